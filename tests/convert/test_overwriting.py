"""`--overwrite` loses nothing: the old model stays until the new one is whole, and inputs and others' files stay."""

import json
import os
import pathlib
import shutil
import subprocess

import pytest

from hetero_moe.checkpoints.merged import damaged_files
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_w8a8
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from tests.convert.test_writing import contents
from tests.running import run_merge


@pytest.fixture
def old(tmp_path, small):
    return shutil.copytree(small("qwen3_moe", "merged"), tmp_path / "old")


@pytest.fixture
def replace_it(w8a8_folder, gguf_file):
    return lambda folder, *progress: run_merge(w8a8_folder, gguf_file, folder, *progress, overwrite=True)


def test_without_room_for_both_the_old_model_is_untouched(old, replace_it, monkeypatch):
    before, usage = contents(old), shutil.disk_usage(old)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="GB free; the old model is kept"):
        replace_it(old)
    assert contents(old) == before


def test_the_old_model_serves_until_the_new_one_is_whole(old, replace_it, merged_folder):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace_it(old, interrupt)
    assert open_checkpoint(old).spec.model_type == "qwen3_moe" and not damaged_files(old, lambda *_: None)
    shares = []
    replace_it(old, lambda done, total: shares.append(done / total))
    assert shares[0] > 0.35 and contents(old) == contents(merged_folder)


@pytest.mark.parametrize("renames", [0, 1, 3, 9])
def test_a_crash_in_the_swap_is_completed_by_the_same_command(old, replace_it, merged_folder, monkeypatch, renames):
    rename, turns = pathlib.Path.rename, iter(range(renames))

    def crashing(path, target):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pathlib.Path, "rename", crashing)
        replace_it(old)
    if renames:
        with pytest.raises(InputError, match="is unfinished"):
            open_checkpoint(old)
    else:
        assert open_checkpoint(old).spec.model_type == "qwen3_moe"
    assert contents(replace_it(old)) == contents(merged_folder)


def test_only_files_that_we_wrote_are_deleted(tmp_path, w8a8_folder, merged_folder, replace_it):
    folder = shutil.copytree(w8a8_folder, tmp_path / "out")
    mine = dict.fromkeys(("lora-00001-of-00002.safetensors", "lora.safetensors.index.json", "vocab.json"), b"mine")
    for name, data in mine.items():
        (folder / name).write_bytes(data)
    assert contents(replace_it(folder)) == contents(merged_folder) | mine


def test_a_file_of_the_users_is_never_written_over(tmp_path, w8a8_folder, replace_it):
    folder = shutil.copytree(w8a8_folder, tmp_path / "out")
    (mine := folder / "model-00002-of-00004.safetensors").write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match=f"{mine} is not a file that we wrote"):
        replace_it(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("marker", [None, "UNFINISHED"])
def test_a_vendors_download_is_not_ours(tmp_path, w8a8_folder, replace_it, marker):
    folder = shutil.copytree(w8a8_folder, tmp_path / "vendor", ignore=shutil.ignore_patterns("hetero_moe*"))
    if marker:
        (folder / marker).write_text("a note to myself")
    before = contents(folder)
    with pytest.raises(InputError, match="choose another output folder"):
        replace_it(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("link", ["-rs", "-rl"])
def test_an_input_is_never_deleted_however_it_is_linked(tmp_path, w8a8_folder, gguf_file, link):
    folder = shutil.copytree(w8a8_folder, tmp_path / "w8a8")
    subprocess.run(["cp", link, folder, tmp_path / "view"], check=True)
    before = contents(folder)
    with pytest.raises(InputError, match="overlaps the input"):
        run_merge(tmp_path / "view", gguf_file, folder, overwrite=True)
    assert contents(folder) == before


def test_unfinished_work_on_other_weights_is_never_resumed(tmp_path, small, float_folder):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    source, out = shutil.copytree(float_folder, tmp_path / "source"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        quantize_w8a8(open_checkpoint(source), Destination(out, interrupt))
    (source / "nohup.out").write_text("a log changes nothing")
    with pytest.raises(KeyboardInterrupt):
        quantize_w8a8(open_checkpoint(source), Destination(out, interrupt))
    before = (weights := source / "model.safetensors").stat()
    shutil.copyfile(small("granitemoe", calm=True) / "model.safetensors", weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="unfinished work on other inputs"):
        quantize_w8a8(open_checkpoint(source), Destination(out))
    quantize_w8a8(open_checkpoint(source), Destination(out, overwrite=True))
    assert contents(out) == contents(small("granitemoe", "w8a8", calm=True))
    assert json.loads((out / "hetero_moe_w8a8.json").read_text())["format_version"] == 1
