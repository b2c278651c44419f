import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from hetero_moe.cache.disk import PageFiles
from hetero_moe.engine.messages import Failure, Request, Sampling, Vocabulary
from hetero_moe.engine.sampling import grammar
from hetero_moe.engine.sampling.grammar import GrammarCompiler
from hetero_moe.errors import InputError
from hetero_moe.options import EngineOptions
from hetero_moe.planning.ceilings import Ceilings
from hetero_moe.planning.sizing import size_cache
from hetero_moe.serving import monitor
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from tests import builders
from tests.running import engine_for, generate, logits_of, random_tokens, without_ids


def test_preemption_and_batching_change_no_output(merged_folder):
    jobs = [
        (random_tokens(length, length), Sampling(max_tokens=150, seed=length, logprobs=2, prompt_logprobs=scored))
        for length, scored in ((100, None), (120, 2), (5, None), (127, 0), (250, 2))
    ]
    roomy = engine_for(merged_folder)
    alone = [generate(roomy, [job])[0] for job in jobs]
    tight = engine_for(merged_folder, max_model_len=512, kv_cache_tokens=512, max_num_batched_tokens=40)
    assert [without_ids(each) for each in generate(tight, jobs)] == alone
    assert tight.scheduler.preemptions > 1 and tight.cache.paged.pool.available == 4


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_a_cache_hit_changes_no_output(small, family):
    """The second turn's cached pages were written partly by prefill and partly by decode."""
    warm, cold = (engine_for(small(family, "gguf"), enable_prefix_caching=each) for each in (True, False))
    prompt, sampling = random_tokens(250), Sampling(max_tokens=20, seed=1, logprobs=3)
    (first,) = generate(warm, [(prompt, sampling)])
    prompt = [*prompt, *(each.token for each in first), 5, 6]
    jobs = [(prompt, sampling), (prompt, replace(sampling, prompt_logprobs=1)), (prompt[:256], sampling)]
    hits, misses = generate(warm, jobs), generate(cold, jobs)
    assert [each[0].cached for each in hits + misses] == [256, 0, 128, 0, 0, 0]
    assert [*map(without_ids, hits)] == [*map(without_ids, misses)] and len(hits[1][0].prompt_logprobs) == 271


def test_prompt_logprobs_survive_a_preemption_in_mid_prompt(merged_folder):
    engine = engine_for(merged_folder)
    job = random_tokens(300), Sampling(max_tokens=0, logprobs=0, prompt_logprobs=0)
    engine.add(Request(0, *job))
    assert engine.step() == []
    (sequence,) = engine.scheduler.running
    engine.scheduler.remove(sequence)
    engine.scheduler.add(sequence)
    while not (outputs := engine.step()):
        pass
    expected = torch.tensor(logits_of(engine, job[0])).log_softmax(-1)[range(299), job[0][1:]]
    np.testing.assert_allclose([each.chosen for each in outputs[0].prompt_logprobs], expected, atol=1e-5)
    assert (outputs[0].token, outputs[0].finish) == (None, "length")


def test_a_reply_ends_at_a_stop_token_or_a_full_context(merged_folder):
    jobs = [([5] * 120, Sampling(max_tokens=999)), ([5], Sampling(logit_bias={9: 100}, stop_tokens=frozenset({9})))]
    full, stopped = generate(engine_for(merged_folder, max_model_len=128), jobs)
    assert [each.finish for each in full] == [None] * 7 + ["length"]
    assert [(each.token, each.finish) for each in stopped] == [(9, "stop")]


def test_nan_fails_its_own_request_and_leaves_nothing_in_the_cache(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][7] = float("nan")

    source = builders.save_model(tmp_path / "float", tie_word_embeddings=False)
    engine = engine_for(builders.edited_copy(source, tmp_path / "nan", poison))
    good = ([5, 6], Sampling(max_tokens=5, temperature=0, logprobs=0))
    (before,) = generate(engine, [good])
    bad, beside = generate(engine, [([7] * 100, Sampling(max_tokens=5)), good])
    assert isinstance(bad[0], Failure) and "NaN" in bad[0].message
    assert without_ids(beside) == before == generate(engine, [good])[0]


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
@pytest.mark.parametrize("static", [False, True])
def test_a_key_or_value_that_overflows_fails_its_request(tmp_path, small, isa, projection, static):
    """A static W8A8 layer behind attention rounds its input to a fixed range, which must not lose the fault."""

    def enlarge(tensors):
        tensors[f"model.layers.2.self_attn.{projection}.weight"] *= 2.0**100
        if static:
            name = "model.layers.2.self_attn.o_proj."
            tensors |= {name + key: each for key, each in builders.static_w8a8(tensors[name + "weight"]).items()}

    engine = engine_for(builders.edited_copy(small("llama"), tmp_path / "large", enlarge), isa=isa)
    ((result,),) = generate(engine, [([5, 6, 7], Sampling(max_tokens=5))])
    assert isinstance(result, Failure) and "has overflowed" in result.message


@pytest.mark.parametrize("at", [130, 255, 290])
def test_no_nan_reaches_a_cache_or_stays_in_a_page(small, tmp_path, at):
    """Chunks end at 128, 256 and 300."""

    def poison(tensors):
        tensors["model.embed_tokens.weight"][1] = float("nan")

    model = builders.edited_copy(small("qwen3_moe"), tmp_path / "nan", poison)
    engine = engine_for(model, max_num_batched_tokens=128, max_num_seqs=1, kv_cache_dir=tmp_path)
    (prompt := random_tokens(300))[at] = 1
    ((result,),) = generate(engine, [(prompt, Sampling(max_tokens=1))])
    engine.worker.store.flush()
    assert isinstance(result, Failure) and engine.cache.paged.pool.idle == at // 128
    assert len(list(tmp_path.glob("*/*.kv"))) == at // 128
    for page in range(engine.cache.paged.pool.size):
        layout = engine.worker.plan.checkpoint.spec.caches()[0]
        by_head = engine.runner.read_cache("page", page)[0].reshape(-1, 128 * layout.token_bytes() // layout.heads)
        assert np.isfinite(by_head[:, -2 * 128 * 4 :].view(np.float32)).all()  # the units of its keys and values


def test_a_grammar_or_a_sampler_that_fails_fails_its_own_request(merged_folder):
    vocabulary = Vocabulary([b"", b"a"], frozenset(), frozenset([0]), load_tokenizer(merged_folder).as_json())
    engine = engine_for(merged_folder, grammars=lambda: GrammarCompiler(vocabulary))
    good = [5], Sampling(max_tokens=5, temperature=0)
    unspellable, impossible = Sampling(grammar="start: /[bc]/"), Sampling(temperature=float("nan"), top_p=0.5)
    *bad, beside = generate(engine, [([5], unspellable), ([5], impossible), good])
    assert ["schema" in bad[0][0].message, "NaN" in bad[1][0].message] == [True, True]
    assert without_ids(beside) == generate(engine, [good])[0]


def test_others_go_on_while_a_grammar_compiles_or_a_page_is_read(merged_folder, tmp_path, monkeypatch):
    def held_up(work):
        return lambda *arguments, **named: release.wait(60) and work(*arguments, **named)

    vocabulary = Vocabulary([b"", b"a", b"b"], frozenset(), frozenset([0]), load_tokenizer(merged_folder).as_json())
    stored, release = (random_tokens(300), Sampling(max_tokens=1)), threading.Event()
    generate(first := engine_for(merged_folder, kv_cache_dir=tmp_path), [stored])
    first.worker.store.flush()
    monkeypatch.setattr(grammar, "LLMatcher", held_up(grammar.LLMatcher))
    monkeypatch.setattr(PageFiles, "read", held_up(PageFiles.read))
    engine = engine_for(merged_folder, grammars=lambda: GrammarCompiler(vocabulary), kv_cache_dir=tmp_path)
    for id, job in enumerate(
        [([5], Sampling(grammar="start: /[ab]/", max_tokens=1)), stored, ([6], Sampling(max_tokens=4))]
    ):
        engine.add(Request(id, *job))
    assert [[output.id for output in engine.step()] for _ in range(5)] == [[2], [2], [2], [2], []]
    release.set()
    outputs = []
    while not engine.is_idle:
        outputs += engine.step()
    assert [each.token for each in outputs if each.id == 0] in ([1], [2])
    assert [each.cached for each in outputs if each.id == 1] == [256]


@pytest.mark.parametrize(
    ("flags", "spare_pages", "expected"),
    [
        ({}, 10_000, (1024, 128)),
        ({}, 40, (1024, 20)),
        ({}, 10, (640, 5)),
        ({"max_model_len": 1000}, 10, (1000, 8)),
        ({"kv_cache_tokens": 200}, 10, (256, 2)),
        ({"max_model_len": 1025}, 99, "model's own context"),
        ({"max_model_len": 1000}, 7, "lower --max-model-len"),
        ({"max_model_len": 1000, "kv_cache_tokens": 200}, 99, "cannot hold one context"),
    ],
)
def test_cache_sizing(flags, spare_pages, expected):
    arguments = EngineOptions(**flags), 1024, 1000, 1000 * spare_pages, 500 * spare_pages
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            size_cache(*arguments)
    else:
        assert size_cache(*arguments) == expected


def test_a_long_prompts_progress_is_reported_and_logged(merged_folder, monkeypatch, caplog):
    engine = engine_for(merged_folder, max_num_batched_tokens=128)
    watcher = monitor.Monitor(engine, Ceilings(1e9, 1e9))
    engine.add(Request(0, random_tokens(300), Sampling(max_tokens=1)))
    engine.step()
    monkeypatch.setattr(monitor, "_PROMPT_S", 0)
    with caplog.at_level("INFO"):
        watcher.log(watcher.report())
    assert "reading prompts: 128 of 300 tokens" in caplog.text
