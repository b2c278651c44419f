import numpy as np
import pytest
import torch
import transformers

from hetero_moe import _kernels
from hetero_moe.engine.messages import Sampling
from hetero_moe.engine.sampling.sampler import NotFiniteError, Sampler, logprobs_of
from hetero_moe.host.threads import start_kernels

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
CONTEXT = start_kernels()


def sample(sampler, logits):
    (token,) = _kernels.sample(CONTEXT, [sampler.draw(logits)])
    sampler.accept(token)
    return token


def spread(logits):
    """Over a row of many blocks with a ragged end, among tokens that are far less likely."""
    row = np.full(1171, -300, np.float32)
    row[::30] = logits
    return row


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 5, 1, 0), (1.7, 0, 0.7, 0), (1.2, 12, 0.8, 0), (1, 99, 0.01, 0), (2, 0, 0.95, 0.3)],
)
def test_distribution_is_that_of_transformers(temperature, top_k, top_p, min_p):
    scores = torch.tensor(LOGITS)[None].clone()
    scores[0, 3] += 2
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, scores)
    scores = transformers.TopKLogitsWarper(top_k or 40)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()
    sampler = Sampler(
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=1, logit_bias={90: 2})
    )
    draws, row = 20_000, spread(LOGITS)
    shares = np.bincount([sample(sampler, row) for _ in range(draws)], minlength=len(row))[::30] / draws
    assert np.all(np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}, {"top_k": 1}])
def test_limits_that_mean_greedy(options):
    assert sample(Sampler(Sampling(**options)), LOGITS) == LOGITS.argmax()


@pytest.mark.parametrize("seed", [0, -5, 10**30])
def test_any_integer_seeds(seed):
    first, second = (Sampler(Sampling(seed=seed)) for _ in range(2))
    assert [sample(first, LOGITS) for _ in range(20)] == [sample(second, LOGITS) for _ in range(20)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 2}, [0, 1, 2, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1, 0]),
        ({"repetition_penalty": 9}, [0, 2, 0, 0, 0]),  # alone in counting the prompt
        ({"min_tokens": 2, "stop_tokens": {0}}, [1, 1, 0, 0, 0]),
    ],
)
def test_penalties(options, expected):
    sampler = Sampler(Sampling(temperature=0, **options), prompt=[1])
    assert [sample(sampler, np.array([3, 2, 1.5], np.float32)) for _ in range(5)] == expected


@pytest.mark.parametrize("size", [40, 1171, 150_001])
def test_logprobs(size):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    expected = torch.tensor(logits).double().log_softmax(0)
    few, none, many = logprobs_of(CONTEXT, [(logits, 7, 3), (logits, 7, 0), (logits, 7, 50)])
    assert few.chosen == pytest.approx(expected[7].item(), abs=3e-6) and none.top == []
    assert expected.argsort(descending=True)[few.rank - 1] == 7
    top = expected.topk(min(50, size))
    assert [id for id, _ in many.top] == top.indices.tolist() and few.top == many.top[:3]
    assert [value for _, value in many.top] == pytest.approx(top.values.tolist(), abs=3e-6)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.9}, {"temperature": 100}, {"temperature": 0}])
def test_only_allowed_tokens_come_however_unlikely_they_are(options):
    sampler, row = Sampler(Sampling(allowed=(1, 130, 131, 1170), banned=((1170,),), **options)), spread(LOGITS)
    assert {sample(sampler, row) for _ in range(200)} == ({1} if options.get("temperature") == 0 else {1, 130, 131})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("at", [0, 500, 1169])
def test_any_logit_that_is_not_finite_is_a_fault(value, at):
    (row := spread(LOGITS))[at] = value
    with pytest.raises(NotFiniteError):
        sample(Sampler(Sampling(temperature=0)), row)


@pytest.mark.parametrize("penalty", [1e-300, 1e-38, 1e38])
def test_an_extreme_penalty_still_gives_a_token(penalty):
    sampler = Sampler(Sampling(repetition_penalty=penalty, top_p=0.5, temperature=2e-5), prompt=range(20))
    assert all(0 <= sample(sampler, LOGITS) < 40 for _ in range(50))


def test_rows_on_the_pool_get_what_they_would_alone():
    rows = np.random.default_rng(1).normal(0, 2, (9, 5000)).astype(np.float32)
    samplers = [[Sampler(Sampling(seed=seed, top_p=0.8)) for seed in range(9)] for _ in range(2)]
    together = _kernels.sample(CONTEXT, [each.draw(row) for each, row in zip(samplers[0], rows, strict=True)])
    assert together == [sample(each, row) for each, row in zip(samplers[1], rows, strict=True)]
