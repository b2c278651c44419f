"""Quantized copies of hub models, and what `cache` lists and removes."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import xxhash
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from hetero_moe import LLM, SamplingParams
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.hubs.model import HubModel, locate
from hetero_moe.hubs.names import hub_name
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, HubOptions
from tests.hubs import standin
from tests.hubs.common import WEIGHTS, either_hub, files_in, large_files, offline, printed, with_config

OPTIONS = EngineOptions()


def scaling(name):
    return obtain(name, OPTIONS).open().spec.logits_scaling


def rows():
    return [line.split()[::3] for line in printed("cache").splitlines()[:-1]]


@either_hub
def test_a_copy_outlives_its_source_and_follows_the_makers_edits(hub, float_folder, prefix, tmp_path, monkeypatch):
    name, files = f"{prefix}me/small", files_in(float_folder)
    hub.publish("me/small", files)
    copy = obtain(name, OPTIONS).quantized
    assert rows()[:2] == [["download", name], ["quantized", name]] and not (copy / "config.json").exists()
    hub.publish("me/small", with_config(files, logits_scaling=2))
    assert scaling(name) == 2
    printed("cache", "--remove", "download", "--remove", "checksums")
    assert not large_files(tmp_path / "hf") and not large_files(tmp_path / "ms")
    hub.sent.clear()
    assert scaling(name) == 2
    hub.publish("me/small", with_config(files, logits_scaling=3))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert scaling(name) == 3 and [path for path, *_ in hub.sent] == ["config.json"]
    printed("cache", "--remove", "headers")
    with offline():
        assert scaling(name) == 3 and obtain(name, OPTIONS).quantized == copy
    printed("cache", "--remove", name)
    assert not copy.exists()


def test_repositories_and_revisions_share_a_copy_but_not_a_config(hub, float_folder):
    hub.publish("me/base", files := files_in(float_folder))
    hub.publish("me/variant", with_config(files, logits_scaling=2))
    copy = obtain("me/base", OPTIONS).quantized
    printed("cache", "--remove", "download")
    hub.sent.clear()
    assert obtain("me/variant", OPTIONS).quantized == copy
    assert obtain("me/base", EngineOptions(revision=standin.commit_of(files))).quantized == copy
    assert hub.bytes_sent(WEIGHTS) < 1 << 15
    with offline():
        assert (scaling("me/base"), scaling("me/variant")) == (0.7, 2)


@pytest.mark.parametrize("keeps_download", [True, False])
@pytest.mark.parametrize("edit", [{"config.json": b"{"}, {"tokenizer.json": b"{}"}])
def test_an_edit_that_we_refuse_blocks_no_restart(hub, float_folder, caplog, keeps_download, edit):
    def reply():
        return LLM("me/small", max_model_len=256).generate("the", SamplingParams(temperature=0))[0].outputs[0].token_ids

    hub.publish("me/small", float_folder)
    before = reply()
    if not keeps_download:
        printed("cache", "--remove", "download")
    hub.publish("me/small", files_in(float_folder) | edit)
    assert reply() == before and "as it last worked" in caplog.text


def test_the_old_copy_serves_until_the_new_one_is_finished(hub, small):
    def fail(*_):
        raise KeyboardInterrupt

    hub.publish("me/small", small("qwen3_moe"))
    old = obtain("me/small", OPTIONS).quantized
    printed("cache", "--remove", "download")
    hub.publish("me/small", small("qwen3_moe", calm=True))
    with pytest.raises(KeyboardInterrupt):
        obtain("me/small", OPTIONS, fail)
    with offline():
        assert obtain("me/small", OPTIONS).quantized == old
    assert obtain("me/small", OPTIONS).quantized != old and not old.exists()


@either_hub
def test_removing_frees_what_it_says_and_spares_what_another_quant_uses(hub, prefix, tmp_path):
    sizes = {"m-Q4_K_M.gguf": 10, "m-Q8_0.gguf": 20, "mmproj-F16.gguf": 40}
    hub.publish("me/small", files := {name: os.urandom(size * 10**6) for name, size in sizes.items()})
    four, eight = (f"{prefix}me/small:{quant}" for quant in ("Q4_K_M", "Q8_0"))

    def fetch(name):
        return HubModel(hub_name(name), HubOptions(), wants_vision=True).fetch()

    def megabytes_freed(word):
        before = sum(large_files(tmp_path).values())
        said = float(printed("cache", "--remove", word).split()[-2])
        freed = (before - sum(large_files(tmp_path).values())) // 10**6
        assert said == freed / 1000
        return freed

    for name in (four, four.lower(), eight):
        fetch(name)
    assert f"0.01 GB  {four} (and 0.04 GB that others use too)" in printed("cache")
    assert megabytes_freed(four) == 10
    hub.publish("me/small", files | {"m-Q8_0.gguf": os.urandom(30 * 10**6)})
    path = fetch(eight)
    assert megabytes_freed("outdated") == 20 and path.with_name("mmproj-F16.gguf").exists()
    assert megabytes_freed(eight) == 70 and not large_files(tmp_path)


def test_what_another_program_finished_for_us_stays_whole(hub, float_folder):
    hub.publish("me/small", float_folder)
    hub.refusals["model.safetensors"] = [404]
    with pytest.raises(InputError):
        locate("me/small")
    theirs = Path(huggingface_hub.snapshot_download("me/small"))
    printed("cache", "--remove", "download")
    assert files_in(theirs) == files_in(float_folder)


def test_a_blob_in_the_clients_shared_store_is_freed(hub, tmp_path):
    hub.publish("me/large", {"a.gguf": bytes(10**7)})
    place = {"blob_path": str(locate("me/large").resolve()), "cache_dir": tmp_path / "hf"}
    assert publish_blob_to_shared_store(**place, xet_hash="a" * 64, expected_size=10**7)
    assert "0.01 GB" in printed("cache", "--remove", "me/large").splitlines()[-1] and not large_files(tmp_path)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


@pytest.mark.parametrize("was_finished", [True, False])
def test_a_download_listed_in_the_first_format_is_ours_only_if_it_was_finished(
    hub, float_folder, tmp_path, was_finished
):
    hub.publish("me/small", float_folder)
    link = Path(huggingface_hub.snapshot_download("me/small")) / "model.safetensors"
    partial = link.resolve().with_suffix(".incomplete")
    if not was_finished:
        partial.touch()
    write_json(
        tmp_path / "own/.downloads/a.json", {"version": 1, "name": "me/small", "files": [str(link), str(partial)]}
    )
    printed("cache", "--remove", "me/small")
    assert bool(large_files(tmp_path)) == link.exists() != was_finished and not partial.exists()


def test_a_copy_noted_in_the_first_format_is_reused_but_never_its_config(hub, float_folder, tmp_path):
    copy = tmp_path / "own" / f"small-{'0' * 16}"
    quantize_merged(open_checkpoint(float_folder), start_kernels(), Destination(copy))
    hub.publish("me/small", files := with_config(files_in(float_folder), logits_scaling=2))
    listed = [standin.tree_entry(*file) for file in files.items()]
    rows = [(each["path"], each["size"], each["oid"], each.get("lfs", {}).get("oid")) for each in listed]
    use = {"version": 1, "origin": "me/small", "key": "0" * 16}
    use["hub_version"] = xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())
    write_json(tmp_path / "own/.uses" / xxhash.xxh3_128_hexdigest(b"me/small"), use)
    with offline(), pytest.raises(InputError, match=f"could not be fetched.*serve {copy}"):
        obtain("me/small", OPTIONS)
    assert obtain("me/small", OPTIONS).quantized == copy and hub.bytes_sent(WEIGHTS) < 1 << 15
    with offline():
        assert scaling("me/small") == 2
