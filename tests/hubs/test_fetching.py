"""Downloads from a hub that fails, lies or moves on."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from modelscope_hub import HubApi

from hetero_moe.errors import InputError
from hetero_moe.hubs.model import locate
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, HubOptions
from tests import builders
from tests.hubs import standin
from tests.hubs.common import HARDWARE, WEIGHTS, either_hub, files_in, large_files, offline, printed, with_config


def flipped(suffix):
    return lambda path, data: data[:-1] + bytes([data[-1] ^ 1]) if path.endswith(suffix) else data


def sharded(folder):
    """Its files, with the weights under a shard's name and an index."""
    files = files_in(folder)
    files["model-00001-of-00001.safetensors"] = files.pop("model.safetensors")
    index = {"weight_map": {"any": "model-00001-of-00001.safetensors"}}
    return files | {"model.safetensors.index.json": json.dumps(index).encode()}


@pytest.mark.parametrize(
    ("left", "resumes_at"), [(lambda data: data[:1000], 1000), (lambda data: b"bad", 0), (lambda data: data + b"!", 0)]
)
def test_a_download_resumes_within_a_file_and_a_bad_part_heals(hub, gguf_file, tmp_path, left, resumes_at):
    data = gguf_file.read_bytes()
    hub.publish("me/small", {"small.gguf": data})
    hub.refusals["small.gguf"] = [404]
    with pytest.raises(InputError, match="resumes when run again"):
        locate("me/small")
    (partial,) = tmp_path.glob("hf/*/.partial/*/*")
    partial.write_bytes(left(data))
    assert locate("me/small").read_bytes() == data
    assert hub.sent[-1] == ("small.gguf", resumes_at, len(data) - resumes_at)


def test_a_file_too_large_for_one_reply_comes_in_ranges(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 1000)
    hub.publish("me/large", {"a.gguf": (data := os.urandom(2500))})
    hub.refusals["a.gguf"] = [429]
    assert locate("me/large").read_bytes() == data
    assert [each[1:] for each in hub.sent] == [(0, 1000), (1000, 1000), (2000, 500)]


@either_hub
@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors"])
def test_no_damaged_file_is_kept(hub, float_folder, prefix, damaged):
    hub.publish("me/small", float_folder)
    hub.alters = flipped(damaged)
    with pytest.raises(InputError, match=r"damaged|mismatch"):
        locate(f"{prefix}me/small")
    with offline(), pytest.raises(InputError, match="could not be fetched"):
        locate(f"{prefix}me/small")
    hub.alters = flipped("nothing")
    assert files_in(locate(f"{prefix}me/small")) == files_in(float_folder)


def test_an_edited_file_is_neither_served_as_the_hubs_nor_lost(hub, float_folder):
    hub.publish("me/small", float_folder)
    config = locate("me/small") / "config.json"
    builders.edit_json(config, rope_theta=5)
    with pytest.raises(InputError, match=r"is not the hub's config\.json"):
        locate("me/small")
    assert json.loads(config.read_text())["rope_theta"] == 5
    config.resolve().unlink()
    assert files_in(locate("me/small")) == files_in(float_folder)


@pytest.mark.parametrize(
    ("prefix", "url"),
    [("", "/revision/"), ("", "/tree/"), ("", "small.gguf"), ("modelscope://", "small.gguf")],
)
def test_a_rate_limit_is_waited_out(hub, gguf_file, prefix, url):
    hub.publish("me/small", {"small.gguf": gguf_file.read_bytes()})
    hub.refusals[url] = [429]
    assert "granitemoe" in printed("inspect", f"{prefix}me/small") and not hub.refusals[url]


def test_a_lasting_rate_limit_does_not_stop_a_model_that_is_here(hub):
    hub.publish("me/small", {"a.gguf": b"weights"})
    path = locate("me/small")
    hub.refusals["/tree/"] = 429
    assert locate("me/small") == path


@pytest.mark.parametrize(("prefix", "variable"), [("", "HF_TOKEN"), ("modelscope://", "MODELSCOPE_API_TOKEN")])
def test_a_gated_repository_says_so(hub, float_folder, prefix, variable):
    hub.publish("me/gated", float_folder)
    hub.refusals["/resolve/|FilePath"] = 401
    with pytest.raises(InputError, match=f"is gated or private.*{variable}"):
        printed("inspect", f"{prefix}me/gated")


@pytest.mark.parametrize(
    ("listed", "commit"),
    [
        ({"path": "../../../../out.gguf"}, None),
        ({"path": "/out.gguf"}, None),
        ({"lfs": {"oid": "../../../out", "size": 1, "pointerSize": 1}}, None),
        ({"lfs": None, "oid": "../../../out"}, None),
        ({}, "..%2F..%2Fout"),
    ],
)
def test_nothing_that_a_hub_lists_leads_out_of_the_cache(hub, tmp_path, monkeypatch, listed, commit):
    entry = standin.tree_entry
    monkeypatch.setattr(standin, "tree_entry", lambda *file: entry(*file) | listed)
    if commit:
        monkeypatch.setattr(standin, "commit_of", lambda _: commit)
    hub.publish("me/small", {"a.gguf": b"weights"})
    with pytest.raises(InputError, match=r"outside the repository|no hash"):
        locate("me/small")
    assert not hub.sent and not list(tmp_path.iterdir())


@either_hub
def test_a_model_stays_whole_until_its_update_is(hub, small, prefix):
    name, options = f"{prefix}me/small", EngineOptions(quantization="none")
    old, new = sharded(small("qwen3_moe")), with_config(files_in(small("qwen3_moe", calm=True)), norm_topk_prob=False)

    def served_offline():
        with offline():
            return files_in(obtain(name, options).path)

    hub.publish("me/small", old)
    obtain(name, options)
    hub.publish("me/small", new)
    printed("plan", name, *HARDWARE)
    assert served_offline() == old
    hub.refusals["model.safetensors"] = 404
    with pytest.raises(InputError, match="fetching failed"):
        obtain(name, options)
    assert served_offline() == old
    hub.refusals.clear()
    assert files_in(obtain(name, options).path) == new == served_offline()


@either_hub
def test_a_quant_is_found_offline_after_another_was_fetched_from_a_later_commit(hub, prefix):
    hub.publish("me/small", {"m-Q4_K_M.gguf": b"four", "m-Q8_0.gguf": b"eight"})
    locate(f"{prefix}me/small:Q4_K_M")
    hub.publish("me/small", {"m-Q4_K_M.gguf": b"FOUR", "m-Q8_0.gguf": b"EIGHT"})
    locate(f"{prefix}me/small:Q8_0")
    with offline():
        assert [locate(f"{prefix}me/small:{quant}").read_bytes() for quant in ("q4_k_m", "Q8_0")] == [b"four", b"EIGHT"]


def fetch_with_client(prefix, **options):
    if prefix:
        return Path(HubApi().download_repo("me/small", "model", **options))
    return Path(huggingface_hub.snapshot_download("me/small", **options))


@either_hub
def test_what_the_hubs_client_has_fetched_is_used_and_never_removed(hub, float_folder, prefix, tmp_path):
    hub.publish("me/small", float_folder)
    theirs = fetch_with_client(prefix)
    with offline():
        assert locate(f"{prefix}me/small") == theirs
    hub.sent.clear()
    hub.publish("me/small", files_in(float_folder) | {"more.json": b"{}"})
    locate(f"{prefix}me/small")
    assert not hub.bytes_sent(WEIGHTS) and len(large_files(tmp_path)) == 1
    printed("cache", "--remove", "download")
    assert {name: (theirs / name).read_bytes() for name in files_in(float_folder)} == files_in(float_folder)


@either_hub
def test_a_download_serves_the_hubs_client_and_another_machine(hub, float_folder, prefix, tmp_path, monkeypatch):
    hub.publish("me/small", float_folder)
    path = printed("download", f"{prefix}me/small", "--download-dir", tmp_path / "disk").strip()
    assert files_in(Path(path)) == files_in(float_folder)
    moved = shutil.copytree(tmp_path / "disk", tmp_path / "moved", symlinks=True)
    monkeypatch.setenv("HETERO_MOE_CACHE", str(tmp_path / "another"))
    with offline():
        assert files_in(locate(f"{prefix}me/small", HubOptions(download_dir=moved))) == files_in(float_folder)
        assert files_in(fetch_with_client(prefix, cache_dir=moved, local_files_only=True)) == files_in(float_folder)


def test_modelscopes_folder_with_two_commits_is_not_guessed_at(hub, float_folder):
    hub.publish("me/small", sharded(float_folder))
    fetch_with_client("modelscope://")
    hub.publish("me/small", float_folder)
    fetch_with_client("modelscope://")
    with offline(), pytest.raises(InputError, match="weights of two commits"):
        locate("modelscope://me/small")
    assert files_in(locate("modelscope://me/small")) == files_in(float_folder)


def test_a_disk_without_links_takes_a_download(hub, float_folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    hub.publish("me/small", files := files_in(float_folder) | {"same.json": b"{}", "twin.json": b"{}"})
    assert files_in(locate("me/small")) == files
