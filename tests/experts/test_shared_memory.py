"""Experts that stay in shared memory."""

import gc
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hetero_moe import _kernels
from hetero_moe.errors import InputError
from hetero_moe.experts import shared_memory
from hetero_moe.host.folders import file_system
from tests.running import TOKENS, engine_for, logits_of


@pytest.fixture
def shm():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def start(shm, monkeypatch):
    """Starts an engine, checks it against one with no cache, and returns how many matrices it had to load."""
    load, loaded = shared_memory.load_matrix, []
    monkeypatch.setattr(shared_memory, "load_matrix", lambda *arguments: loaded.append(1) or load(*arguments))

    def run(path):
        gc.collect()
        loaded.clear()
        cached = logits_of(engine_for(path, expert_cache=shm), TOKENS[:40])
        np.testing.assert_array_equal(cached, logits_of(engine_for(path), TOKENS[:40]))
        return len(loaded)

    return run


def files(shm):
    return sorted(shm.glob("*/*"))


@pytest.mark.parametrize("form", ["gguf", "w8a8"])
def test_a_second_start_attaches_and_reads_no_expert(shm, start, small, form):
    path = small("qwen3_moe", form)
    assert start(path) == 3 * len(files(shm)) > 0 and start(path) == 0
    assert {each.stat().st_mode & 0o077 for each in shm.rglob("*")} == {0}


def test_what_is_stale_or_half_written_is_rebuilt_and_not_kept(shm, start, gguf_file, tmp_path, monkeypatch):
    path = shutil.copy(gguf_file, tmp_path / "model.gguf")
    everything, layers = start(path), len(files(shm))
    files(shm)[0].rename(files(shm)[0].with_suffix(".part"))
    os.truncate(files(shm)[1], 4096)
    assert start(path) == 6
    path.write_bytes(path.read_bytes())
    assert start(path) == everything
    monkeypatch.setattr(_kernels, "LAYOUT_VERSION", -1)
    assert start(path) == everything
    two_nodes = _kernels.Context([(-1, [cpu]) for cpu in [min(os.sched_getaffinity(0))] * 2], "scalar")
    monkeypatch.setattr("hetero_moe.devices.select.start_kernels", lambda *_: two_nodes)
    assert [start(path), start(path), len(files(shm))] == [everything, 0, layers]


def test_what_a_running_server_uses_is_shared_and_never_swept(shm, start, small):
    one, other = small("qwen3_moe", "gguf"), small("granitemoe", "gguf")
    running = engine_for(one, expert_cache=shm)
    assert start(one) == 0 and start(other) > 0 and start(one) == 0
    before = logits_of(running, TOKENS[:9])
    shutil.rmtree(running.runner.model.experts.memory.shared.folder)  # the documented way to free it
    np.testing.assert_array_equal(logits_of(running, TOKENS[:9]), before)


def test_servers_that_start_together_build_one_copy(shm, gguf_file, monkeypatch):
    load, loaded, together = shared_memory.load_matrix, [], threading.Barrier(2)
    monkeypatch.setattr(shared_memory.SharedTiles, "sweep", lambda _: together.wait(60))
    monkeypatch.setattr(
        shared_memory, "load_matrix", lambda *arguments: loaded.append(time.sleep(0.03)) or load(*arguments)
    )
    with ThreadPoolExecutor(2) as pool:
        engines = list(pool.map(lambda _: engine_for(gguf_file, expert_cache=shm), range(2), timeout=60))
    np.testing.assert_array_equal(*(logits_of(engine, TOKENS[:9]) for engine in engines))
    assert len(loaded) == 3 * len(files(shm))


def test_attached_experts_count_as_memory_that_is_there(shm, gguf_file, monkeypatch):
    monkeypatch.setattr("hetero_moe.host.topology.Host.available_bytes", lambda _: 10**10)
    cold, warm = (engine_for(gguf_file, expert_cache=shm).worker.plan.host.available for _ in range(2))
    assert (cold, warm) == (10**10, 10**10 + sum(each.stat().st_size for each in files(shm)))


def test_a_disk_or_a_small_tmpfs_is_refused_before_loading(shm, gguf_file, monkeypatch):
    assert file_system(shm / "not" / "yet") == "tmpfs"
    with pytest.raises(InputError, match="is on proc; it needs tmpfs"):
        engine_for(gguf_file, expert_cache=Path("/proc/self"))
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 100, 10, 10, 0, 0, 0, 0, 255)))
    with pytest.raises(InputError, match="--shm-size"):
        engine_for(gguf_file, expert_cache=shm)
    assert not files(shm)
