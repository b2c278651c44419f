"""From a name to the files of a model."""

import os
import shutil
from pathlib import Path

import httpx
import pytest

from hetero_moe import LLM
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.errors import InputError
from hetero_moe.hubs.choice import choose, mmproj_for
from hetero_moe.hubs.model import locate
from hetero_moe.hubs.names import HubName, hub_name
from hetero_moe.hubs.obtain import obtain
from hetero_moe.hubs.repository import HubFile
from hetero_moe.options import EngineOptions, HubOptions
from hetero_moe.weights.formats.gguf_file import read_gguf
from tests.hubs.common import WEIGHTS, either_hub, offline, printed
from tests.running import serving


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models/here").mkdir(parents=True)
    assert hub_name("hf.co/a/b:Q4_K_M") == HubName("a/b", quant="Q4_K_M")
    assert hub_name("modelscope://a/b/c/d.gguf") == HubName("a/b", True, file="c/d.gguf")
    for path in ("models/here", "models/here/missing.gguf", "models/x.gguf", "/a/b", "./a/b", "../a", "a", "~/a"):
        assert hub_name(path) is None
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert hub_name("a/b").is_on_modelscope and not hub_name("hf://a/b").is_on_modelscope


@pytest.mark.parametrize(
    ("quant", "path"),
    [("q4_k", "Qwen3-Q4_K.gguf"), ("Q4_K_M", "Qwen3.Q4_K_M.gguf"), ("IQ2_M", "UD-IQ2_M/m.gguf"), ("F16", "m-f16.gguf")],
)
def test_a_quant_is_told_from_those_that_begin_alike(quant, path):
    paths = ["Qwen3-Q4_K.gguf", "Qwen3.Q4_K_M.gguf", "UD-IQ2_M/m.gguf", "m-f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
    assert choose(HubName("a/b", quant=quant), [HubFile(each, 1) for each in paths]) == [HubFile(path, 1)]


@either_hub
def test_only_the_named_quant_is_fetched_and_only_once(hub, quants, prefix):
    hub.publish("me/small", quants)
    with pytest.raises(InputError, match=r"several.*small:Q4_K_M .* GB  fits.*small:UD-Q5_K_XL"):
        obtain(f"{prefix}me/small", EngineOptions())
    assert not hub.sent
    served = obtain(f"{prefix}me/small:q5_k_xl", EngineOptions())
    shards = {f"UD-Q5_K_XL/{each.path.name}": each.read_bytes() for each in served.files}
    assert len(shards) > 1 and shards == {name: data for name, data in quants.items() if "XL" in name}
    assert not hub.bytes_sent("Q4_K_M|imatrix")
    hub.sent.clear()
    assert obtain(f"{prefix}me/small/{max(shards)}", EngineOptions()).path == served.path
    with offline():
        assert obtain(f"{prefix}me/small:UD-Q5_K_XL", EngineOptions()).path == served.path and not hub.sent


@pytest.mark.parametrize(
    ("other", "is_a_model"),
    [
        ("imatrix_unsloth.gguf", False),
        ("Big-imatrix.gguf", False),
        ("Big-BF16.imatrix.gguf", False),
        ("Big-IQ2XXS-chat-imatrix.gguf", True),
        ("mmproj-F16.gguf", False),
        ("Big.MMPROJ-f16.gguf", False),
        ("MTP/Big-Q8_0.gguf", False),
        ("mtp-Big-Q8_0.gguf", False),
        ("dspark-Big-Q8_0.gguf", False),
        ("dflash-Big-Q8_0.gguf", False),
        ("eagle3-Big-Q8_0.gguf", False),
        ("Big-MTP-Q8_0.gguf", True),
    ],
)
def test_one_rule_says_what_is_a_model_on_a_hub_and_in_a_folder(tmp_path, gguf_file, other, is_a_model):
    files = [HubFile("Big-Q4_K_M.gguf", 1), HubFile(other, 1)]
    for file in files:
        (tmp_path / file.path).parent.mkdir(exist_ok=True)
        (tmp_path / file.path).symlink_to(gguf_file)
    if is_a_model:
        for find in (lambda: choose(HubName("a/b"), files), lambda: read_gguf(tmp_path)):
            with pytest.raises(InputError, match="several"):
                find()
    else:
        assert choose(HubName("a/b"), files) == files[:1]
        assert read_gguf(tmp_path).files[0].path.name == files[0].path
    assert choose(HubName("a/b", file=other), files) == files[1:]


def test_another_programs_copy_of_the_weights_is_no_shard(tmp_path, float_folder):
    folder = shutil.copytree(float_folder, tmp_path / "a")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert [file.path.name for file in open_checkpoint(folder).files] == ["model.safetensors"]


def test_of_several_encoders_the_models_own_is_fetched_in_16_bits():
    files = [HubFile(f"mmproj-{model}-{type}.gguf", 1) for model in ("Big", "Fine") for type in ("F32", "F16", "Q8_0")]
    assert mmproj_for(HubFile("Q4/Fine-Q4_K_M.gguf", 1), files) == [HubFile("mmproj-Fine-F16.gguf", 1)]
    assert not mmproj_for(HubFile("a/b/Fine-Q4_K_M.gguf", 1), files)


@either_hub
def test_revisions_and_the_download_folder(hub, prefix, tmp_path):
    hub.publish("me/small", {"a.gguf": b"new"})
    hub.publish("me/small", {"a.gguf": b"old"}, "v1")
    path = locate(f"{prefix}me/small", HubOptions(revision="v1", download_dir=tmp_path / "there"))
    assert path.read_bytes() == b"old" and path.is_relative_to(tmp_path / "there")
    assert locate(f"{prefix}me/small").read_bytes() == b"new"
    hub.publish("me/small", {"a.gguf": b"now"})
    assert locate(f"{prefix}me/small").read_bytes() == b"now"
    with pytest.raises(InputError, match="me/absent: no such path, and it could not be fetched"):
        locate(f"{prefix}me/absent")


def test_another_models_tokenizer_needs_none_of_its_shards(hub, float_folder, merged_folder):
    hub.publish("me/small", float_folder)
    LLM(merged_folder, tokenizer="me/small", max_model_len=256)
    assert hub.bytes_sent("tokenizer.json") and not hub.bytes_sent(WEIGHTS)


def test_merge_and_inspect_take_hub_ids(hub, w8a8_folder, merged_folder, quants, tmp_path):
    hub.publish("me/w8a8", w8a8_folder)
    hub.publish("me/gguf", quants)
    assert printed("inspect", "me/w8a8") == printed("inspect", w8a8_folder)
    printed("merge", "--safetensors", "modelscope://me/w8a8", "--gguf", "me/gguf:Q4_K_M", "--output", tmp_path / "out")
    for shard in merged_folder.glob("*.safetensors"):
        assert (tmp_path / "out" / shard.name).read_bytes() == shard.read_bytes()


def test_llama_cpps_launch_line_serves_from_a_hub(hub, quants, tmp_path):
    hub.publish("me/small", quants)
    line = "-hf me/small:Q4_K_M -c 1K --jinja -ngl 99 --served-model-name one two"
    with serving(None, tmp_path / "log", *line.split(), env=os.environ | {"LLAMA_API_KEY": "unused"}) as server:
        assert httpx.get(f"{server.url}/v1/models").status_code == 401  # the client below has that key
        assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("one", 1024), ("two", 1024)]
        assert server.client.completions.create(model="two", prompt="fox", max_tokens=2).usage.completion_tokens
