"""Hardware files."""

from pathlib import Path

import pytest

from hetero_moe.errors import InputError, ListedError
from hetero_moe.planning.hardware import Hardware, read_hardware

HOST = "memory_gb: 64\nread_gb_s: 90\n"


def read(tmp_path, text):
    (tmp_path / "box.yaml").write_text(text)
    return read_hardware(tmp_path / "box.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "memory_gb is missing; read_gb_s is missing"),
        ("just words", "name: value"),
        (HOST + "version: 2", "version is 2"),
        (HOST + "card: cuda", "card_memory_gb is missing; for a machine with no card, remove card;"),
        (HOST + "card: cuda\ncard_memory_gb:", "card_memory_gb is missing"),
        (HOST + "card_read_gb_s: 900", "remove card_read_gb_s"),
        (HOST + "threads: 2\nnuma_nodes: 4", "numa_nodes is 4, but"),
        (HOST + "memory-gb: 32", "memory-gb appears twice"),
        (HOST + "threads: [1]\nint8_gmac_s: nan", "threads is .*; int8_gmac_s is nan"),
    ],
)
def test_a_bad_description_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=f"box.yaml.*{message}"):
        read(tmp_path, text)


def test_a_shipped_file_is_found_by_name_but_never_in_place_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("desktop-24gb-gpu", "configs/hardware/desktop-24gb-gpu.yaml"):
        assert read_hardware(Path(name)).card == "cuda"
    with pytest.raises(FileNotFoundError):
        read_hardware(Path("mine/desktop-24gb-gpu.yaml"))


def test_all_faults_come_at_once_with_what_each_key_means(tmp_path):
    with pytest.raises(ListedError) as raised:
        read(tmp_path, "memory_gb: 64GB\nthread: 8\ncard: amd")
    lines = [line.strip() for line in raised.value.lines]
    assert lines[1:6] == [
        "memory_gb is 64GB, and should be a valid number",
        "read_gb_s is missing",
        "card is amd, and should be 'npu' or 'cuda'",
        "thread is not a key; did you mean threads?",
        "card_memory_gb is missing; for a machine with no card, remove card",
    ]
    assert [line.split()[0] for line in lines[8:]] == list(Hardware.model_fields)
    assert "channels" in lines[10]


def test_the_first_releases_files_open_with_a_word_on_the_card(tmp_path, caplog):
    assert read(tmp_path, HOST + "card: CUDA\ncard_memory_gb: 12").card == "cuda" and not caplog.text
    assert read(tmp_path, HOST + "version: 1\ncard_memory_gb: 64").card == "npu"
    assert "taken to be Ascend's" in caplog.text
