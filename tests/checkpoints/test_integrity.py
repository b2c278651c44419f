"""The weights that are served are the ones that were asked for: not a mixture, not damaged, and not a stale copy."""

import fcntl
import os
import random
import shutil

import numpy as np
import pytest

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.worker import start_worker
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, TextOptions
from hetero_moe.serving.jobs import TextSetup
from hetero_moe.weights import checksums
from tests import builders
from tests.running import TOKENS, engine_for, logits_of, run_merge


def renamed_over(path):
    """As rsync and downloaders replace a file."""
    shutil.copy2(path, new := path.with_name("new"))
    new.rename(path)


def rewritten(path):
    """As `cp -p` does."""
    before = path.stat()
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def midway(change, path):
    """A progress report that makes the change once."""
    pending = [path]
    return lambda done, total: pending and done > 0.4 * total and change(pending.pop())


@pytest.mark.parametrize("change", [renamed_over, rewritten])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_source_that_changes_under_quantize_is_an_error(tmp_path, float_folder, change, name):
    source = shutil.copytree(float_folder, tmp_path / "source")
    with pytest.raises(InputError, match=f"{source / name} has changed"):
        quantize_merged(
            open_checkpoint(source), start_kernels(), Destination(tmp_path / "out", midway(change, source / name))
        )
    with pytest.raises(InputError, match="is unfinished"):
        open_checkpoint(tmp_path / "out")


def test_a_gguf_that_changes_under_merge_is_an_error(tmp_path, w8a8_folder, gguf_file):
    gguf = shutil.copy(gguf_file, tmp_path / "a.gguf")
    with pytest.raises(InputError, match=f"{gguf} has changed"):
        run_merge(w8a8_folder, gguf, tmp_path / "out", midway(renamed_over, gguf))


@pytest.mark.parametrize(
    "name", ["model-00001-of-00004.safetensors", "model-00004-of-00004.safetensors", "config.json"]
)
def test_a_file_that_changes_under_loading_is_an_error(tmp_path, merged_folder, name):
    """Whether it has been read already or not."""
    folder = shutil.copytree(merged_folder, tmp_path / "copy")
    with pytest.raises(InputError, match=f"{folder / name} has changed"):
        start_worker(EngineConfig(served(folder), EngineOptions()), midway(renamed_over, folder / name))


def test_a_model_that_changes_between_two_processes_is_an_error(tmp_path, merged_folder):
    model = obtain(str(shutil.copytree(merged_folder, tmp_path / "copy")), EngineOptions())
    renamed_over(model.path / "tokenizer.json")
    with pytest.raises(InputError, match=r"tokenizer\.json has changed"):
        engine_for(model)


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read for their checksums."""
    names, read = [], checksums.read_checksum
    monkeypatch.setattr(
        checksums, "read_checksum", lambda file, *more: names.append(file.path.name) or read(file, *more)
    )
    return names


def test_one_damaged_block_in_any_shard_is_refused_by_name(tmp_path, merged_folder):
    folder, rng = shutil.copytree(merged_folder, tmp_path / "copy"), random.Random(0)
    engine_for(folder)
    for shard in sorted(folder.glob("*.safetensors")):
        data, before = shard.read_bytes(), shard.stat()
        at = rng.randrange(len(data) // 2, len(data) - 144)
        shard.write_bytes(data[:at] + bytes(144) + data[at + 144 :])
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        for _ in range(2):  # the second time, from what was remembered
            with pytest.raises(InputError, match=f"{shard} is damaged"):
                engine_for(folder)
        shard.write_bytes(data)
    engine_for(folder)


def test_unchanged_shards_are_checked_once_after_each_boot(tmp_path, merged_folder, hashed, monkeypatch):
    folder = shutil.copytree(merged_folder, tmp_path / "copy")
    open_checkpoint(folder)
    assert not hashed
    counts = []
    for boot in ("first", "first", "second"):
        monkeypatch.setattr(checksums, "_boot_id", lambda boot=boot: boot)
        engine_for(folder)
        counts.append(len(hashed))
    assert counts == [4, 4, 8]


def test_shards_are_checked_even_if_nothing_can_be_remembered(merged_folder, gguf_file, hashed, monkeypatch):
    monkeypatch.setenv("HETERO_MOE_CACHE", str(gguf_file / "not a folder"))
    engine_for(merged_folder)
    assert len(hashed) == 4


@pytest.fixture
def source(tmp_path, small, monkeypatch):
    monkeypatch.setenv("HETERO_MOE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(small("qwen3_moe"), tmp_path / "model")


def served(folder):
    return obtain(str(folder), EngineOptions())


def copies(source):
    return {path: path.stat().st_ctime_ns for path in source.with_name("cache").glob("[!.]*/*.safetensors")}


def test_edits_beside_the_weights_take_effect_without_a_new_copy(source, hashed):
    plain, first = logits_of(engine_for(served(source)), TOKENS), copies(source)
    (source / "nohup.out").write_text("a log")
    (source / "chat_template.jinja").write_text("edited: {{ messages[-1].content }}")
    builders.edit_json(source / "config.json", norm_topk_prob=False)
    model = served(source)
    assert copies(source) == first and hashed.count("model.safetensors") == 1
    assert not np.array_equal(logits_of(engine_for(model), TOKENS), plain)
    template = TextSetup(model, TextOptions()).tokenizer.template
    assert template.render([{"content": "hi"}], [], {}) == "edited: hi"


def test_the_same_weights_touched_or_moved_keep_their_copy(source):
    served(source)
    first = copies(source)
    (source / "model.safetensors").touch()
    assert served(source).quantized == served(shutil.copytree(source, source.with_name("twin"))).quantized
    assert copies(source) == first


def test_other_weights_at_the_same_size_and_time_replace_the_copy(source, small):
    os.utime(weights := source / "model.safetensors", (1, 1))
    twin = shutil.copytree(source, source.with_name("twin"))
    first = served(source).quantized
    assert served(twin).quantized == first
    for folder, is_still_used in ((source, True), (twin, False)):
        shutil.copyfile(small("qwen3_moe", calm=True) / weights.name, folder / weights.name)
        os.utime(folder / weights.name, (1, 1))
        assert served(folder).quantized != first and first.exists() == is_still_used


def test_another_recipe_replaces_the_copy(source, monkeypatch):
    first = served(source).quantized
    monkeypatch.setattr("hetero_moe.hubs.copies.RECIPE", "better")
    assert served(source).quantized.exists() and not first.exists()


def test_one_models_lock_blocks_no_other(source, float_folder, monkeypatch):
    flock, inner = fcntl.flock, []
    monkeypatch.setattr(fcntl, "flock", lambda file, how: flock(file, how | fcntl.LOCK_NB))  # an error, not a hang
    obtain(str(source), EngineOptions(), lambda *_: inner or inner.append(served(float_folder)))
    assert len({path.parent for path in copies(source)}) == 2


@pytest.mark.parametrize("form", ["gguf_file", "merged_folder"])
def test_loading_drops_the_page_cache_as_it_goes(request, monkeypatch, form):
    def drop(file, offset, size, advice):
        dropped.append(size or os.fstat(file).st_size)

    dropped = []
    monkeypatch.setattr("hetero_moe.weights.files._LEAST_DROPPED_BYTES", 1 << 16)  # this model's tensors are small
    monkeypatch.setattr(os, "posix_fadvise", drop)
    monkeypatch.setattr("hetero_moe.engine.worker.drop_from_page_cache", lambda _: None)  # the sweep at the end
    checkpoint = engine_for(request.getfixturevalue(form)).worker.plan.checkpoint
    assert sum(dropped) >= sum(each.nbytes for each in checkpoint.experts)
