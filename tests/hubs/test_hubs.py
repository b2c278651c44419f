"""Models by their hub ids, through the hubs' own clients."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from modelscope_hub import config as modelscope_config
from typer.testing import CliRunner

from hetero_moe import LLM, SamplingParams
from hetero_moe.cli.main import app
from hetero_moe.errors import InputError
from hetero_moe.host.topology import Host
from hetero_moe.hubs.choice import choose
from hetero_moe.hubs.model import HubModel, locate
from hetero_moe.hubs.names import HubName, hub_name
from hetero_moe.hubs.repository import HubFile
from hetero_moe.options import EngineOptions, HubOptions
from hetero_moe.planning.obtain import obtain
from tests.gguf_builder import save_gguf
from tests.hubs.standin import running_hub
from tests.running import serving

WEIGHTS = r"\.(gguf|safetensors)$"
either_hub = pytest.mark.parametrize("prefix", ["", "modelscope://"])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        places = {"HF_HUB_CACHE": "hf", "MODELSCOPE_CACHE": "ms", "MODELSCOPE_HOME": "ms", "HETERO_MOE_CACHE": "own"}
        for name, folder in places.items():
            monkeypatch.setenv(name, str(tmp_path / folder))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.url)
        # The clients have read the environment already.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr(modelscope_config, "_default_config", None)
        yield hub


@pytest.fixture(scope="module")
def quants(float_folder, gguf_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    save_gguf(float_folder, folder / "small-UD-Q5_K_XL.gguf", split_max_tensors=20)
    shards = {f"UD-Q5_K_XL/{each.name}": each.read_bytes() for each in folder.iterdir()}
    return {**shards, "small-Q4_K_M.gguf": gguf_file.read_bytes(), "imatrix.gguf": b"no model", "README.md": b""}


def printed(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def go_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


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
def test_only_the_named_quant_is_fetched_and_only_once(hub, quants, prefix, monkeypatch):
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
    go_offline(monkeypatch)
    assert obtain(f"{prefix}me/small:UD-Q5_K_XL", EngineOptions()).path == served.path and not hub.sent


def test_a_download_resumes_within_a_file_and_is_checked(hub, gguf_file):
    data = gguf_file.read_bytes()
    hub.publish("me/small", {"small.gguf": data})
    hub.damages = True
    with pytest.raises(InputError, match="arrived damaged"):
        locate("me/small")
    model = HubModel(HubName("me/small"), HubOptions())
    model._repository.partial_path(model.weights[0]).write_bytes(data[:1000])
    hub.sent.clear()
    assert locate("me/small").read_bytes() == data and hub.sent == [("small.gguf", 1000, len(data) - 1000)]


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


@pytest.mark.parametrize(
    ("config", "options", "host", "message"),
    [
        ({"model_type": "mamba"}, {}, {}, "^me/small/config.json: the architecture 'mamba'"),
        ({}, {"max_model_len": 1 << 30}, {}, "--max-model-len"),
        ({}, {"tensor_parallel_size": 7}, {}, "7"),
        ({}, {}, {"memory": 1 << 20}, "would not fit"),
        ({}, {}, {"disk": 1000}, "on the disk of"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weights_are_fetched(
    hub, float_folder, monkeypatch, config, options, host, message
):
    files = {each.name: each.read_bytes() for each in float_folder.iterdir()}
    hub.publish("me/small", files | {"config.json": json.dumps(json.loads(files["config.json"]) | config).encode()})
    if "memory" in host:
        monkeypatch.setattr(Host, "available_bytes", lambda _: host["memory"])
    if "disk" in host:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=host["disk"]))
    with pytest.raises(InputError, match=message):
        obtain("me/small", EngineOptions(**options))
    assert hub.sent and not hub.bytes_sent(WEIGHTS)


def test_a_type_that_we_cannot_make_is_refused_before_the_hub_is_asked(hub):
    with pytest.raises(InputError, match="we quantize only to"):
        obtain("me/small", EngineOptions(expert_type="IQ2_S"))
    assert not hub.sent


def test_a_bad_flag_is_refused_before_quantizing(hub, float_folder, tmp_path):
    with pytest.raises(InputError, match="--max-model-len"):
        obtain(str(float_folder), EngineOptions(max_model_len=1 << 30))
    assert not list(tmp_path.glob("own/[!.]*"))


@either_hub
def test_a_gguf_is_described_from_its_header(hub, gguf_file, prefix):
    hub.publish("me/small", {"small-Q4_K_M.gguf": gguf_file.read_bytes()})
    name, flags = f"{prefix}me/small:Q4_K_M", ["--hardware", "epyc-9004-cpu-only"]
    assert printed("inspect", name) == printed("inspect", gguf_file)
    assert printed("plan", name, *flags) == printed("plan", gguf_file, *flags)
    with pytest.raises(InputError, match="--max-model-len"):
        obtain(name, EngineOptions(max_model_len=1 << 30))
    assert hub.bytes_sent(WEIGHTS) < gguf_file.stat().st_size / 4


def test_a_rehearsal_fetches_no_weights(hub, float_folder, monkeypatch):
    hub.publish("me/small", float_folder)
    monkeypatch.setattr("hetero_moe.planning.ceilings._BUFFER_BYTES", 1 << 24)
    text = printed("bench", "me/small", "--prompt-tokens", 40, "--output-tokens", 3, "--depth", 300, "--rounds", 1)
    assert "weights are random" in text and "decode-4" in text
    llm = LLM("me/small", load_format="dummy", max_model_len=256)
    assert len(llm.generate("the", SamplingParams(max_tokens=5, ignore_eos=True))[0].outputs[0].token_ids) == 5
    assert hub.bytes_sent("tokenizer.json") and not hub.bytes_sent(WEIGHTS)


@either_hub
def test_a_model_that_has_been_planned_can_be_planned_offline(hub, float_folder, prefix, monkeypatch):
    hub.publish("me/small", float_folder)
    command = "plan", f"{prefix}me/small", "--hardware", "epyc-9004-cpu-only"
    online = printed(*command)
    go_offline(monkeypatch)
    assert "decode" in online and printed(*command) == online
    with pytest.raises(InputError, match="could not be fetched"):
        locate(f"{prefix}me/small")


def test_planning_a_newer_revision_leaves_the_fetched_one_for_offline_use(hub, float_folder, monkeypatch):
    hub.publish("me/small", float_folder)
    fetched = locate("me/small")
    hub.publish("me/small", hub.repositories["me/small", "main"] | {"chat_template.jinja": b"{{ messages }}"})
    printed("plan", "me/small", "--hardware", "epyc-9004-cpu-only")
    go_offline(monkeypatch)
    assert locate("me/small") == fetched


def test_another_models_tokenizer_goes_to_the_download_folder(hub, float_folder, merged_folder, tmp_path):
    hub.publish("me/small", float_folder)
    LLM(merged_folder, tokenizer="me/small", download_dir=tmp_path / "there", max_model_len=256)
    assert [each.relative_to(tmp_path).parts[0] for each in tmp_path.rglob("tokenizer.json")] == ["there"]


def test_merge_and_inspect_take_hub_ids(hub, w8a8_folder, merged_folder, quants, tmp_path):
    hub.publish("me/w8a8", w8a8_folder)
    hub.publish("me/gguf", quants)
    assert "granitemoe" in printed("inspect", "me/w8a8") and not hub.bytes_sent(WEIGHTS)
    printed("merge", "--safetensors", "modelscope://me/w8a8", "--gguf", "me/gguf:Q4_K_M", "--output", tmp_path / "out")
    for shard in merged_folder.glob("*.safetensors"):
        assert (tmp_path / "out" / shard.name).read_bytes() == shard.read_bytes()


@either_hub
def test_a_quantized_copy_outlives_its_source_until_the_hub_has_other_files(
    hub, float_folder, prefix, monkeypatch, tmp_path
):
    hub.publish("me/small", float_folder)
    name = f"{prefix}me/small"
    copy = obtain(name, EngineOptions()).quantized
    assert [line.split()[::3] for line in printed("cache").splitlines()[:2]] == [
        ["download", name],
        ["quantized", name],
    ]
    printed("cache", "--remove", "download")
    sizes = [each.stat().st_size for cache in ("hf", "ms") for each in (tmp_path / cache).rglob("*") if each.is_file()]
    assert max(sizes, default=0) < 1000
    hub.sent.clear()
    assert obtain(name, EngineOptions()).path == copy and not hub.sent
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert obtain(name, EngineOptions()).path == copy
    hub.publish("me/small", hub.repositories["me/small", "main"] | {"chat_template.jinja": b"{{ messages }}"})
    assert obtain(name, EngineOptions()).quantized == copy and hub.bytes_sent(WEIGHTS)
    printed("cache", "--remove", name)
    assert not copy.exists()


def test_llama_cpps_launch_line_serves_from_a_hub(hub, quants, tmp_path):
    hub.publish("me/small", quants)
    line = "-hf me/small:Q4_K_M -c 1K --jinja -ngl 99 --served-model-name one two"
    with serving(None, tmp_path / "log", *line.split(), env=os.environ) as server:
        assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("one", 1024), ("two", 1024)]
        assert server.client.completions.create(model="two", prompt="fox", max_tokens=2).usage.completion_tokens
