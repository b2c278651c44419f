"""What `plan` tells people to run. Each command is then run."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from hetero_moe.checkpoints.drafts import for_speculation
from hetero_moe.cli.main import app
from hetero_moe.convert.estimate import Estimate
from hetero_moe.errors import InputError
from hetero_moe.hubs.names import hub_name
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, ServeOptions
from hetero_moe.planning.catalog import read_catalog
from tests.planning.test_plan import config_of

DOWNLOADS = {download.name: (model, download) for model in read_catalog().models for download in model.downloads}
SMALL_CARD = "threads: 8\nmemory_gb: 62\nread_gb_s: 90\ncard: cuda\ncard_memory_gb: 12"


def planned(*arguments):
    """The text, and the refusal if there is one."""
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)])
    if result.exception and not isinstance(result.exception, InputError):
        raise result.exception
    return result.stdout, result.exception


def commands_in(text):
    """Each as its model and its flags, none of which may be repeated."""
    commands = [shlex.split(line) for line in re.findall(r"^ *hetero-moe serve (.*)", text, re.MULTILINE)]
    for _, *flags in commands:
        names = [word for word in flags if word.startswith("--")]
        assert len(names) == len(set(names)) and "--hardware" not in names
    return commands


def context_in(text):
    return int(re.search(r"; context ([\d,]+)", text)[1].replace(",", ""))


def box_of(tmp_path, text):
    (tmp_path / "box.yaml").write_text(text)
    return tmp_path / "box.yaml"


def serves_options(words):
    """As `serve` itself reads the words."""
    context = typer.main.get_command(app).commands["serve"].make_context("serve", words)
    given = {name: value for name, value in context.params.items() if name in ServeOptions.model_fields}
    return ServeOptions(**{name: value for name, value in given.items() if value is not None})


@pytest.mark.parametrize("name", DOWNLOADS)
def test_the_catalogs_shapes_and_types_add_up_to_the_published_size(name):
    model, download = DOWNLOADS[name]
    checkpoint = for_speculation(model.checkpoint(download), EngineOptions())
    size = 2 * checkpoint.parameter_count if download.is_float else checkpoint.nbytes
    assert size / 1e9 == pytest.approx(download.gb, rel=0.02) and hub_name(name)


@pytest.mark.parametrize(
    ("box", "flags", "among"),
    [
        ("memory_gb: 800\nread_gb_s: 460", [], "unsloth/GLM-5.2-GGUF:UD-Q4_K_XL"),
        (SMALL_CARD, [], "unsloth/Qwen3.8-Flash-Next-GGUF:UD-IQ3_XXS"),
        (SMALL_CARD, ["-c", "128K"], "unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_XL"),
        ("memory_gb: 4\nread_gb_s: 20", [], "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ],
)
def test_each_listed_model_has_its_context_with_its_command(tmp_path, monkeypatch, box, flags, among):
    box = box_of(tmp_path, box)
    text, refusal = planned("--hardware", box, *flags)
    commands = commands_in(text)
    assert not refusal and among in [name for name, *_ in commands] and len(commands) <= 5
    contexts = [int(each.replace(",", "")) for each in re.findall(r"context ([\d,]+);", text)]
    for (name, *words), context in zip(commands, contexts, strict=True):
        model, download = DOWNLOADS[name]
        # The hub is out of reach, so the catalog's estimate stands for the download's headers.
        estimate = Estimate(model.checkpoint(download))
        monkeypatch.setattr("hetero_moe.cli.plan.open_or_estimate", lambda *_, estimate=estimate: estimate)
        again, refusal = planned(tmp_path / "model.gguf", "--hardware", box, *words)
        assert not refusal and context_in(again) >= context >= (131072 if flags else 32768)


def test_a_list_that_would_be_empty_or_false_is_refused(tmp_path):
    _, refusal = planned("--hardware", box_of(tmp_path, "memory_gb: 0.5\nread_gb_s: 20"))
    assert "none of the models" in str(refusal)
    assert "name that model" in str(planned("--hardware", "desktop-24gb-gpu", "--expert-type", "Q3_K")[1])


def test_the_last_line_is_the_typed_command_for_serve(gguf_file, tmp_path):
    (config := tmp_path / "my settings.yaml").write_text("port: 1\napi_key: sesame")
    flags = ["-c", "100", "--max_model_len=1K", "--no-enable-prefix-caching", "--numa-nodes", "0", "--config", config]
    flags += ["--default-chat-template-kwargs", '{"a": "it\'s"}', "--rules", "DeepSeek-V3-Chat-300IA2-npu-serve.yaml"]
    text, _ = planned(gguf_file, "--hardware", "epyc-9004-cpu-only", *flags)
    (words,) = commands_in(text.splitlines()[-1])
    advised, typed = (serves_options(list(map(str, each))) for each in (words, [gguf_file, *flags]))
    assert words[0] == str(gguf_file) and "sesame" not in text and advised.api_key == "sesame"
    assert advised.model_dump(exclude={"rules"}) == typed.model_dump(exclude={"rules"}) and advised.rules
    text, _ = planned(gguf_file, "--hardware", "epyc-9004-cpu-only", "--api-key=secret")
    assert text.endswith('--api-key "${HETERO_MOE_API_KEY:?}"\n') and "secret" not in text


@pytest.mark.parametrize(
    ("is_float", "type", "is_made"), [(True, "Q3_K", True), (True, "IQ2_XXS", False), (False, "Q3_K", False)]
)
def test_a_type_that_serve_would_refuse_needs_another_file(small, gguf_file, is_float, type, is_made):
    path = small("granitemoe") if is_float else gguf_file
    text, _ = planned(path, "--hardware", "epyc-9004-cpu-only", "--expert-type", type)
    assert ("to quantize them here" in text) == is_made
    assert commands_in(text) == [[str(path), "--expert-type", type] if is_made else ["FILE"]]
    if is_made:
        obtain(str(path), EngineOptions(expert_type=type))
    else:
        assert f"cannot be made {type} here" in text
        with pytest.raises(InputError, match="--expert-type"):
            obtain(str(path), EngineOptions(expert_type=type))


def test_the_line_undoes_a_config_files_type_that_serve_would_refuse(gguf_file, tmp_path):
    (config := tmp_path / "c.yaml").write_text("expert_type: IQ2_S")
    text, _ = planned(gguf_file, "--hardware", "epyc-9004-cpu-only", "--config", config)
    ((_, *advised),) = commands_in(text)
    assert obtain(str(gguf_file), serves_options(advised)).path == gguf_file


@pytest.mark.parametrize(("flag", "value"), [("--chat-template", "chatml"), ("--tokenizer", "/missing")])
def test_a_template_or_a_tokenizer_that_serve_would_refuse_gets_no_line(gguf_file, flag, value):
    text, refusal = planned(gguf_file, "--hardware", "epyc-9004-cpu-only", flag, value)
    assert value in str(refusal) and not commands_in(text)


def test_a_good_template_gets_a_line_however_the_model_is_named(merged_folder, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    for model in (merged_folder, merged_folder / "hetero_moe.json", config_of(tmp_path, "Qwen3-235B")):
        text, refusal = planned(model, "--hardware", "epyc-9004-cpu-only", "--chat-template", template)
        assert not refusal and commands_in(text)[-1][1:] == ["--chat-template", str(template)]


@pytest.mark.parametrize(("asked", "is_kept"), [(32768, True), (131072, False)])
def test_the_drafter_is_given_up_before_any_of_the_context(tmp_path, asked, is_kept):
    config = config_of(tmp_path, "DeepSeek-V3", num_nextn_predict_layers=1, max_position_embeddings=163840)
    text, refusal = planned(config, "--hardware", "desktop-24gb-gpu", "-c", asked)
    ((_, *advised),) = commands_in(text)
    assert refusal and serves_options(advised).speculation == "ngram"
    again, refusal = planned(config, "--hardware", "desktop-24gb-gpu", *advised)
    assert not refusal and (context_in(again) == asked) == is_kept and context_in(again) >= 32768


def test_what_serve_refuses_of_a_quantized_file_plan_does_too(gguf_file):
    _, refusal = planned(gguf_file, "--hardware", "epyc-9004-cpu-only", "--quantization", "none")
    assert "needs a float checkpoint" in str(refusal)


@pytest.mark.parametrize(
    ("declared", "flags", "words"),
    [
        (None, ["--max-model-len", 32000], "experts in Q4_K"),
        (None, ["--max-model-len", 16000, "--expert-type", "Q8_0"], "experts in Q4_K"),
        (None, ["--max-model-len", 16000, "--quantization", "none"], "--quantization auto"),
        ("mxfp4", ["--max-model-len", 32000, "--device-expert-layers", 50], "layers' experts on the card"),
        ("mxfp4", ["--max-model-len", 32000, "--device-experts", 100], "as many hot experts as fit"),
        ("NVFP4", ["--max-model-len", 32000], "another file, whose experts are"),
    ],
)
def test_each_remedy_fits_and_keeps_the_context(tmp_path, declared, flags, words):
    more = {"quantization_config": {"quant_method": declared}} if declared else {}
    config = config_of(tmp_path, "Qwen3-235B", **more)
    memory_gb = 110 if declared == "NVFP4" else 128
    box = box_of(tmp_path, f"memory_gb: {memory_gb}\nread_gb_s: 80\ncard: cuda\ncard_memory_gb: 24\nthreads: 8")
    text, _ = planned(config, "--hardware", box, *flags)
    offers = re.findall(r"^(it would fit|all in memory): +(.*)\n(.*)", text, re.MULTILINE)
    assert words in "".join(map("".join, offers))
    for label, what, command in offers:
        ((_, *advised),) = commands_in(command)
        assert not (declared and "--expert-type" in advised)
        other_file = re.search(r"whose experts are (\w+)", what)
        advised += ["--expert-type", other_file[1]] if other_file else []
        again, refusal = planned(config, "--hardware", box, *advised)
        assert not refusal and context_in(again) == flags[1]
        assert label == "it would fit" or "paging:" not in again


def test_too_many_layers_on_the_card_become_the_most_that_fit(tmp_path):
    flags = [config_of(tmp_path, "Qwen3-235B"), "--hardware", "kunpeng-920-atlas-300i-a2", "--device-expert-layers"]
    text, _ = planned(*flags, 90, "-c", 32000)
    count = int(re.search(r"with (\d+) layers' experts", text)[1])
    assert count > 5 and not planned(*flags, count, "-c", 32000)[1] and planned(*flags, count + 1, "-c", 32000)[1]


def test_a_short_context_comes_with_a_way_to_an_agents(tmp_path):
    config = config_of(tmp_path, "Qwen3-235B")
    box = box_of(tmp_path, "memory_gb: 200\nread_gb_s: 80\ncard: cuda\ncard_memory_gb: 16")
    text, _ = planned(config, "--hardware", box)
    (_, *advised), _ = commands_in(text)
    assert "for an agent:" in text and context_in(text) < 32768
    assert context_in(planned(config, "--hardware", box, *advised)[0]) >= 32768
