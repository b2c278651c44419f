"""`merge` and `quantize`: what they write, read back with other people's readers, and how they fail."""

import json
import random
import resource
import shutil
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file

from hetero_moe.checkpoints.merged import damaged_files
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_merged, quantize_w8a8
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.weights import tensor
from tests import builders
from tests.gguf_builder import save_gguf
from tests.running import run_merge


def read_all(folder):
    (index,) = folder.glob("*.index.json")
    places = json.loads(index.read_text())["weight_map"]
    files = {file: load_file(folder / file) for file in set(places.values())}
    assert sum(map(len, files.values())) == len(places)
    return {name: files[file][name] for name, file in places.items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_merge_keeps_both_inputs_bytes(merged_folder, w8a8_folder, gguf_file):
    merged, manifest = read_all(merged_folder), json.loads((merged_folder / "hetero_moe.json").read_text())
    experts = [each for each in gguf.GGUFReader(gguf_file).tensors if "_exps" in each.name]
    for each in experts:
        np.testing.assert_array_equal(merged.pop(each.name), each.data)
    assert manifest["block_types"] == {each.name: each.tensor_type.name for each in experts}
    assert set(manifest["block_types"].values()) == {"Q4_K", "Q6_K"}

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, 3)
    for name, value in read_all(w8a8_folder).items():
        stem, _, suffix = name.rpartition(".")
        if not stem.endswith("_linear"):
            assert torch.equal(merged.pop(f"{names.get_name(stem)}.{suffix}"), value)
    assert not merged


def test_manifest_covers_every_file(merged_folder):
    files = contents(merged_folder)
    manifest = json.loads(files.pop("hetero_moe.json"))
    assert manifest["format_version"] == 1
    assert manifest["files"] == {
        name: {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)} for name, data in files.items()
    }
    assert {"config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"} <= files.keys()


def test_w8a8_checkpoint_is_in_msmodelslims_layout(w8a8_folder, float_folder):
    tensors = read_all(w8a8_folder)
    description = json.loads((w8a8_folder / "quant_model_description.json").read_text())
    assert description.keys() - tensors.keys() == {"version", "model_quant_type"}
    for name, source in load_file(float_folder / "model.safetensors").items():
        if name.endswith(("_proj.weight", "_linear.weight")):
            scale = tensors[f"{name}_scale"]
            assert description[name] == "W8A8_DYNAMIC" and not tensors[f"{name}_offset"].any()
            assert torch.all((tensors[name] * scale - source.float()).abs() <= 0.5001 * scale)
        else:
            assert description[name] == "FLOAT" and torch.equal(tensors[name], source)


@pytest.mark.parametrize("which", ["folder", "last shard"])
def test_split_gguf_merges_to_the_same_bytes(tmp_path, float_folder, w8a8_folder, merged_folder, which):
    (split := tmp_path / "split").mkdir()
    save_gguf(float_folder, split / "small.gguf", split_max_tensors=12)
    run_merge(w8a8_folder, split if which == "folder" else max(split.iterdir()), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(merged_folder)


@pytest.mark.parametrize("share", [0.01, 0.6, 1])
def test_an_interrupted_merge_is_refused_then_resumed(tmp_path, w8a8_folder, gguf_file, merged_folder, share):
    def interrupt(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_merge(w8a8_folder, gguf_file, tmp_path, interrupt)
    with pytest.raises(InputError, match="is unfinished"):
        open_checkpoint(tmp_path)
    assert not {"config.json", "model.safetensors.index.json", "hetero_moe.json"} & contents(tmp_path).keys()
    with (tmp_path / "UNFINISHED").open("ab") as journal:
        journal.write(b'["model-0')  # as a power cut might leave it
    shares = []
    run_merge(w8a8_folder, gguf_file, tmp_path, lambda done, total: shares.append(done / total))
    assert shares[0] > share - 0.35  # only the shard in hand was lost
    assert contents(tmp_path) == contents(merged_folder)


def test_a_disk_that_fills_up_loses_only_the_shard_in_hand(tmp_path, w8a8_folder, gguf_file, merged_folder):
    def fill_up(done, total):
        if done > 0.7 * total:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes now fail in the kernel

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match="model-00004-of-00004"):
            run_merge(w8a8_folder, gguf_file, tmp_path, fill_up)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    written = (first := min(tmp_path.glob("*.safetensors"))).stat().st_mtime_ns
    assert contents(run_merge(w8a8_folder, gguf_file, tmp_path)) == contents(merged_folder)
    assert first.stat().st_mtime_ns == written


def test_quantize_resumes_after_kill_9(tmp_path, float_folder):
    script = """if True:
        import os, pathlib, sys
        from hetero_moe.convert import writer as output
        from hetero_moe.convert import quantize
        from hetero_moe.checkpoints import sources
        from hetero_moe.host.threads import start_kernels
        source, folder = map(pathlib.Path, sys.argv[1:])
        destination = output.Destination(folder, lambda done, total: done > 0.6 * total and os.kill(os.getpid(), 9))
        quantize.quantize_merged(sources.open_checkpoint(source), start_kernels(), destination)"""
    assert subprocess.run([sys.executable, "-c", script, float_folder, tmp_path / "killed"]).returncode == -9
    shares = {"killed": [], "whole": []}
    for name, seen in shares.items():
        destination = Destination(tmp_path / name, lambda done, total, seen=seen: seen.append(done / total))
        quantize_merged(open_checkpoint(float_folder), start_kernels(), destination)
    assert shares["killed"][0] > 0.25 and contents(tmp_path / "killed") == contents(tmp_path / "whole")


def test_a_finished_folder_is_replaced_only_when_asked(tmp_path, small, w8a8_folder, gguf_file, merged_folder):
    folder = shutil.copytree(small("qwen3_moe", "merged"), tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        run_merge(w8a8_folder, gguf_file, folder)
    run_merge(w8a8_folder, gguf_file, folder, overwrite=True)
    assert contents(folder) == contents(merged_folder) | {"notes.txt": b"mine"}


def test_one_flipped_bit_in_any_file_is_found(tmp_path, merged_folder):
    folder, rng = shutil.copytree(merged_folder, tmp_path / "copy"), random.Random(0)
    for name, data in contents(folder).items():
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1
        (folder / name).write_bytes(damaged)
        try:
            (fault,) = damaged_files(folder, lambda *_: None)
        except InputError as error:  # the manifest itself
            fault = str(error)
        assert fault.startswith(str(folder / name))
        (folder / name).write_bytes(data)
    assert not damaged_files(folder, lambda *_: None)


def test_the_mtp_layer_is_kept(tmp_path, small):
    mtp = {"model.layers.3.eh_proj.weight": torch.randn(256, 512), "model.layers.3.enorm.weight": torch.rand(256)}
    folder = builders.edited_copy(small("deepseek_v3"), tmp_path / "float", lambda tensors: tensors.update(mtp))
    builders.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    merged = run_merge(folder, small("deepseek_v3", "gguf"), tmp_path / "merged")
    assert open_checkpoint(merged).mtp.keys() == mtp.keys()
    assert all(torch.equal(read_all(merged)[name], value) for name, value in mtp.items())


def test_two_writers_cannot_share_a_folder(tmp_path, w8a8_folder, gguf_file):
    with pytest.raises(InputError, match="being written by another process"):
        run_merge(w8a8_folder, gguf_file, tmp_path, lambda *_: run_merge(w8a8_folder, gguf_file, tmp_path))


def test_nothing_of_the_users_is_overwritten(tmp_path, w8a8_folder, gguf_file):
    (tmp_path / "notes.txt").write_text("mine")
    for output, message in [
        (tmp_path, "not empty"),
        (tmp_path / "notes.txt", "not a folder"),
        (w8a8_folder, "overlaps"),
    ]:
        with pytest.raises(InputError, match=message):
            run_merge(w8a8_folder, gguf_file, output)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_a_full_disk_is_seen_before_writing(tmp_path, w8a8_folder, gguf_file, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="GB free"):
        run_merge(w8a8_folder, gguf_file, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "message"), [({"seed": 1}, "values of"), ({"num_hidden_layers": 2}, "blk.2.attn_norm")]
)
def test_another_models_gguf_is_refused(tmp_path, w8a8_folder, changes, message):
    other = save_gguf(builders.save_model(tmp_path / "other", **changes), tmp_path / "other.gguf")
    with pytest.raises(InputError, match=f"not the same model.*{message}"):
        run_merge(w8a8_folder, other, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_writers_hold_a_chunk_not_a_tensor(tmp_path, monkeypatch):
    source = builders.save_model(tmp_path / "float", num_local_experts=96, num_hidden_layers=1)
    experts = save_gguf(source, tmp_path / "big.gguf")
    monkeypatch.setattr(tensor, "CHUNK_BYTES", 64 << 10)

    def peak(folder):
        tracemalloc.start()
        try:
            quantize_merged(open_checkpoint(source), start_kernels(), Destination(folder / "own"))
            quantize_w8a8(open_checkpoint(source), Destination(folder / "w8a8"))
            run_merge(folder / "w8a8", experts, folder / "merged")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Twice, since Python now and then rebuilds its table of interned strings, which takes megabytes.
    least = min(peak(tmp_path / name) for name in ("first", "second"))
    assert least < open_checkpoint(experts).weights["blk.0.ffn_up_exps"].nbytes
