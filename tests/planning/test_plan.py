"""`hetero-moe plan`, and the same plan inside `serve`."""

import json
import re
from pathlib import Path

import pytest
import transformers

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli.plan import plan
from hetero_moe.convert.quantize import quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host import process
from hetero_moe.host.threads import start_kernels
from hetero_moe.host.topology import Host
from hetero_moe.planning.estimate import open_or_estimate
from hetero_moe.planning.machine import read_hardware
from tests.full_size import RELEASES
from tests.host.test_host import V2, host_with, machine
from tests.running import engine_for

ATLAS = Path("kunpeng-920-atlas-300i-a2")


@pytest.fixture
def r1(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(transformers.AutoConfig.for_model(**RELEASES["DeepSeek-V3"]).to_dict())
    )
    return str(tmp_path / "config.json")


def figure(text, label):
    return float(re.search(rf"^{label}: +\D*([\d,.]+)", text, re.MULTILINE)[1].replace(",", ""))


def test_deepseek_lands_near_the_known_figures(r1, capsys):
    plan(r1, hardware=ATLAS)
    with_mtp = capsys.readouterr().out
    assert figure(with_mtp, "MTP layer") == 11.6 and f"{62 * 576 * 2:,} bytes a token" in with_mtp
    plan(r1, hardware=ATLAS, speculation="ngram")
    text = capsys.readouterr().out
    assert figure(with_mtp, "CPU experts") - figure(text, "CPU experts") == pytest.approx(7.3, abs=0.1)
    assert "671.0 B parameters; sizes estimated" in text and "70,272 bytes a token" in text
    assert figure(text, "CPU experts") == pytest.approx(380, rel=0.05) and 17 < figure(text, "card") < 20
    assert figure(text, "a token") == pytest.approx(12, rel=0.05)
    assert figure(text, "NUMA node 3") == pytest.approx(figure(text, "host") / 4, abs=0.01)
    assert figure(text, "decode") == pytest.approx(614 / figure(text, "a token"), abs=0.1) and "\nprefill:" not in text
    plan(str(Path(r1).parent), hardware=Path("epyc-9004-cpu-only"))
    text = capsys.readouterr().out
    assert figure(text, "a token") > 28 and "prefill" in text and "card" not in text


def test_what_does_not_fit_is_still_laid_out(r1, tmp_path, capsys):
    (tmp_path / "box.yaml").write_text("version: 1\nmemory-gb: '256'\nread_gb_s: 200\n", "utf-8-sig", newline="\r\n")
    with pytest.raises(InputError, match=r"does not fit: the host needs 4\d\d.* and has 256.0 GB"):
        plan(r1, hardware=tmp_path / "box.yaml")
    assert "decode" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen2_moe"])
def test_an_estimate_is_what_quantizing_gives(small, tmp_path, family):
    quantize_merged(open_checkpoint(small(family)), start_kernels(), Destination(tmp_path))
    assert open_or_estimate(str(small(family)), True).nbytes == pytest.approx(
        open_checkpoint(tmp_path).nbytes, rel=0.001
    )


def test_plan_and_serve_size_the_cache_alike(gguf_file, capsys):
    plan(str(gguf_file), max_num_seqs=3, max_model_len=1000)
    pages = engine_for(gguf_file, max_num_seqs=3, max_model_len=1000).cache.paged.pool.size
    assert figure(capsys.readouterr().out, "KV cache") == 128 * pages == 3072


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (V2 | {"sys/fs/cgroup/pod/memory.max": "1000000"}, r"the host needs .* against 1,000,000\).*cgroup"),
        (
            {"sys/devices/system/node/node0/meminfo": "Node 0 MemFree: 9 kB\nNode 0 Active(file): 1 kB"},
            "node 0.* 10,240",
        ),
    ],
)
def test_serve_refuses_what_cannot_fit_before_loading(gguf_file, tmp_path, monkeypatch, files, message):
    files = {**machine(1, 1024), "proc/meminfo": "MemAvailable: 99000000 kB", **files}
    host = host_with(tmp_path, files, Host.current().allowed_cpus)
    monkeypatch.setattr(Host, "current", lambda: host)
    monkeypatch.setattr("hetero_moe.engine.worker.load_model", None)
    with pytest.raises(InputError, match=message):
        engine_for(gguf_file, numa_nodes=frozenset([0]))


def test_mlock_is_refused_under_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(process.resource, "getrlimit", lambda _: (1, 1))
    monkeypatch.setattr(process.resource, "setrlimit", lambda *_: None)
    with pytest.raises(InputError, match="ulimit -l unlimited"):
        process.lock_memory(host_with(tmp_path, {"proc/self/status": "CapEff:\t0000000000000000"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory_gb: 1", "read_gb_s"),
        ("memory_gb: 1\nread_gb_s: 1\ncards: 2", "cards"),
        ("version: 2", "version"),
        ("", "name"),
    ],
)
def test_a_bad_description_is_named(tmp_path, text, message):
    (tmp_path / "box.yaml").write_text(text)
    with pytest.raises(InputError, match=f"box.yaml.*{message}"):
        read_hardware(tmp_path / "box.yaml")
