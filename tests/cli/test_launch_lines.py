"""Command lines that were written for vLLM, KTransformers or llama.cpp."""

import re
import shlex
from collections import Counter

import pytest
import typer
from typer.testing import CliRunner

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli.flags import ModelChoice
from hetero_moe.cli.main import app
from hetero_moe.compat.launch_flags import FLAGS, PROGRAMS, translate_keywords
from hetero_moe.errors import InputError, ListedError
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, ServeOptions
from tests.builders import edit_json, edited_copy

SERVE = typer.main.get_command(app).commands["serve"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def read(line):
    """The model, and the options that differ from the defaults."""
    given = {
        name: value
        for name, value in SERVE.make_context("serve", shlex.split(line)).params.items()
        if value is not None
    }
    model, options = (
        kind(**{name: given[name] for name in given.keys() & kind.model_fields}) for kind in (ModelChoice, ServeOptions)
    )
    return model.name, options.model_dump(exclude_defaults=True, exclude={"config"})


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        (
            """m --async-scheduling --max-model-len 32k --served-model-name a b c --data-parallel-size 1
            --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 3}' --mm-encoder-tp-mode data""",
            {"max_model_len": 32000, "served_model_name": "a", "served_model_aliases": ("b", "c"),
             "speculation": "mtp"},
        ),
        ("--served-model-name a m --max-model-len auto", {"served_model_name": "a"}),
        ("""m --limit-mm-per-prompt '{"image": 0}' --max_model_len=2K""",
         {"language_model_only": True, "max_model_len": 2048}),
        (
            """--model m --kt-weight-path m --kt-cpuinfer 96 --kt-threadpool-count 2 --kt-num-gpu-experts 30
            --kt-method FP8 --kt-numa-nodes 0 1 --mem-fraction-static 0.8 --chunked-prefill-size 4096 --tp-size 2
            --max-running-requests 4 --max-total-tokens 9000 --disable-radix-cache --attention-backend triton""",
            {
                "threads": 96, "device_experts": 30, "numa_nodes": {0, 1}, "gpu_memory_utilization": 0.8,
                "max_num_batched_tokens": 4096, "tensor_parallel_size": 2, "max_num_seqs": 4, "kv_cache_tokens": 9000,
                "enable_prefix_caching": False,
            },
        ),
        ("-m m -c 0 -t 8 -ngl 0 -fa --jinja --reasoning-budget -1 -tp 2",
         {"threads": 8, "device": "cpu", "tensor_parallel_size": 2}),
        ("m --api-key -secret", {"api_key": "-secret"}),
        (
            """-m m --fit on --cache-reuse 256 --no-context-shift --no-webui --reasoning-format auto -n -1 -cram 0
            -t -1 --threads -1 -np -1 --seed -1 --n-cpu-moe 20 -ot .ffn_.*_exps.=CPU --mirostat 0.0 --no-warmup""",
            {},
        ),
        ("-m m --rope-scale 4 --rope-scaling yarn --yarn-orig-ctx 4096", {"rope_scaling": YARN}),
        (
            """--ignore-eos -l 5-inf -l 6+1.5 --reverse-prompt A --reverse-prompt B --reasoning-effort low
            --chat-template-kwargs '{"a": 1}' -- m""",
            {"override_generation_config": {"ignore_eos": True, "logit_bias": {"5": -100, "6": 1.5},
                                            "stop": ["A", "B"]},
             "default_chat_template_kwargs": {"a": 1, "reasoning_effort": "low"}},
        ),
        (
            "-m m --spec-type ngram-mod --no-cache-prompt -a a,b --device none -lm mmap+mlock --no-mmproj-offload",
            {"speculation": "ngram", "enable_prefix_caching": False, "served_model_name": "a",
             "served_model_aliases": ("b",), "device": "cpu", "mlock": True, "tower_on_cpu": True},
        ),
        (
            """m -O3 -cc.mode=3 --no-enable-lora --cudagraph-capture-sizes 1 2 4 --allowed-media-domains a.org b.org
            --default-chat-template-kwargs.enable_thinking false --limit-mm-per-prompt.image 0 -ep""",
            {"allowed_media_domains": ("a.org", "b.org"), "default_chat_template_kwargs": {"enable_thinking": False},
             "language_model_only": True, "enable_expert_parallel": True},
        ),
    ],
)  # fmt: skip
def test_a_line_does_what_its_author_meant(line, meaning):
    assert read(line) == ("m", meaning)


def test_ktransformers_gguf_of_experts_is_the_model(gguf_file):
    assert read(f"--model m --kt-method LLAMAFILE --kt-weight-path {gguf_file.parent}")[0] == str(gguf_file.parent)


def test_all_bad_flags_are_reported_at_once():
    line = """m --max-modle-len 9 -ot attn=CPU --port x --max-model-len many --speculative-config '{"method": "eagle3"}'
    --hf-overrides {"""
    with pytest.raises(ListedError) as caught:
        read(line)
    words = ["6 flags", "did you mean --max-model-len?", "--rules", "--port", "many", "second model", "not valid JSON"]
    assert [word in text for word, text in zip(words, caught.value.lines, strict=True)] == [True] * 7


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--embeddings", "run llama-server or vLLM beside it"),
        ("--runner pooling", "run llama-server or vLLM beside it"),
        ("--lora a.gguf", "run llama-server or vLLM beside this"),
        ("--no-jinja", "always used"),
        ("--mirostat 2", "the samplers are"),
        ("--rope-scale 4", "needs --rope-scaling"),
        ("--ssl-keyfile secret", "reverse proxy"),
        ("--hf-token secret", "HF_TOKEN"),
        ("--api-key secret secret", "one key"),
        ("--api-key-file /missing", "No such file"),
    ],
)
def test_a_refusal_gives_its_reason_and_no_secret(flags, reason):
    with pytest.raises(InputError, match=reason) as caught:
        read(f"m {flags}")
    assert "secret" not in str(caught.value)


def test_the_key_can_come_from_a_file(tmp_path):
    (path := tmp_path / "keys").write_text("# ours\r\nabc\r\n\r\n")
    assert read(f"m --api-key-file {path}")[1] == {"api_key": "abc"}
    for text in ("", "abc\ndef"):
        path.write_text(text)
        with pytest.raises(InputError, match="one key"):
            read(f"m --api-key-file {path}")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--prot", "--port"), ("-port", "--port"), ("--maxmodellen", "--max-model-len"), ("--ctx-sise", "--ctx-size"),
        ("--tensor-parallel", "--tensor-parallel-size"), ("--model-max-len", "--max-model-len"),
        ("--fat", None), ("--rerankng", None), ("--draft-type", None), ("--model-dir", None), ("--top-a", None),
        ("--min-new-tokens", None), ("--enable-loras", None), ("--disable-prefix-caching", None),
    ],
)  # fmt: skip
def test_a_hint_names_only_a_flag_that_was_meant_and_is_taken(typed, meant):
    with pytest.raises(InputError) as caught:
        read(f"m {typed} 1")
    assert str(caught.value) == f"{typed} is not a flag" + (f"; did you mean {meant}?" if meant else "")


def test_reasons_and_effects_name_only_flags_that_work():
    ours = {flag for each in SERVE.params for flag in (*each.opts, *each.secondary_opts)} | {"--help"}
    working = {f"--{name}" for name, flag in FLAGS.items() if flag.effect}
    named = {name for flag in FLAGS.values() for name in re.findall(r"--[a-z-]+", f"{flag.why} {flag.effect}")}
    assert named - ours - working == set()


def test_no_flag_has_two_meanings():
    names = Counter(name.lstrip("-") for flags in PROGRAMS.values() for name in flags if name.startswith("--"))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_switch_that_is_off_asks_for_nothing():
    assert translate_keywords("LLM", {"enable_lora": False, "enable_sleep_mode": False}) == {}


def test_no_other_programs_flag_hides_behind_one_of_ours():
    assert not {flag.lstrip("-") for each in SERVE.params for flag in (*each.opts, *each.secondary_opts)} & FLAGS.keys()


def test_a_second_name_does_not_replace_a_config_files_model(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m")
    names = {"served_model_name": "a", "served_model_aliases": ("b",)}
    assert read(f"--config {tmp_path / 'c.yaml'} --served-model-name a b") == ("m", names)


def test_config_files_and_python_take_the_same_flags(tmp_path):
    text = "hf-overrides: {rope_scaling: {factor: 4.0}}\nserved_model_name: [a, b]\nspeculative_config: {method: ngram}"
    (tmp_path / "c.yaml").write_text(f"{text}\ndefault-chat-template-kwargs: {{enable_thinking: false}}")
    assert read(f"m --config {tmp_path / 'c.yaml'}")[1] == {
        "hf_overrides": {"rope_scaling": {"factor": 4.0}},
        "served_model_name": "a",
        "served_model_aliases": ("b",),
        "speculation": "ngram",
        "default_chat_template_kwargs": {"enable_thinking": False},
    }
    (tmp_path / "c.yaml").write_text("override_generation_config: {min_p: 0.1}")
    assert read(f"m --config {tmp_path / 'c.yaml'}")[1] == {"override_generation_config": {"min_p": 0.1}}
    assert translate_keywords("LLM", {"speculative_config": {"method": "mtp"}}) == {"speculation": "mtp"}


def test_ktransformers_switch_for_graphs_works_on_a_line_in_a_file_and_in_python(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("model: {use_cuda_graph: false}")
    assert read("m --no-use_cuda_graph")[1] == read(f"m --config {config}")[1] == {"enforce_eager": True}
    assert read("m --use_cuda_graph")[1] == read(f"m --use_cuda_graph --config {config}")[1] == {}
    assert translate_keywords("LLM", {"use_cuda_graph": False}) == {"enforce_eager": "True"}


@pytest.mark.parametrize("form", ["float", "gguf", "merged"])
@pytest.mark.parametrize(
    "flags", [{"rope_scaling": YARN}, {"hf_overrides": {"text_config": {"rope_parameters": YARN}}}]
)
def test_an_override_is_as_good_as_an_edited_config(small, tmp_path, form, flags):
    edited = edited_copy(small("qwen3_moe"), tmp_path / "edited", lambda tensors: None)
    edit_json(edited / "config.json", rope_scaling=YARN)
    served = obtain(str(small("qwen3_moe", form)), EngineOptions(**flags))
    got, want, plain = served.open().spec, open_checkpoint(edited).spec, open_checkpoint(small("qwen3_moe")).spec
    assert (
        got.layers[0].sublayer("attn").block.rotary
        == want.layers[0].sublayer("attn").block.rotary
        != plain.layers[0].sublayer("attn").block.rotary
    )
    assert got.max_model_len == want.max_model_len
    assert not served.quantized or served.quantized == obtain(str(served.path), EngineOptions()).quantized


def test_an_override_that_would_change_nothing_is_refused(float_folder):
    with pytest.raises(InputError, match="--hf-overrides: rope_scalling"):
        obtain(str(float_folder), EngineOptions(hf_overrides={"rope_scalling": YARN}))


def test_the_help_is_grouped_and_whole():
    top, serve = (CliRunner().invoke(app, [*words, "--help"]).stdout for words in ([], ["serve"]))
    assert "..." not in top.partition("Commands:")[2]
    assert all(f"\n{title}:\n" in serve for title in ("Model", "Device", "Cards", "HTTP", "Prompts and replies"))
    with pytest.raises(InputError, match="name a model"):
        read("")
