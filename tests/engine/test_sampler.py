import numpy as np
import pytest
import torch
import transformers

from hetero_moe.engine.messages import Sampling
from hetero_moe.engine.sampling.sampler import Sampler, logprobs_of

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)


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
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=1, logit_bias={3: 2})
    )
    draws = 8000
    shares = np.bincount([sampler.sample(LOGITS) for _ in range(draws)], minlength=40) / draws
    assert np.all(np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}, {"top_k": 1}])
def test_limits_that_mean_greedy(options):
    assert Sampler(Sampling(**options)).sample(LOGITS) == LOGITS.argmax()


@pytest.mark.parametrize("seed", [0, -5, 10**30])
def test_any_integer_seeds(seed):
    first, second = (Sampler(Sampling(seed=seed)) for _ in range(2))
    assert [first.sample(LOGITS) for _ in range(20)] == [second.sample(LOGITS) for _ in range(20)]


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
    assert [sampler.sample(np.array([3, 2, 1.5], np.float32)) for _ in range(5)] == expected


def test_logprobs():
    expected = torch.tensor(LOGITS).log_softmax(0)
    result = logprobs_of(LOGITS, 7, 3)
    assert result.chosen == pytest.approx(expected[7].item(), abs=1e-6)
    assert [id for id, _ in result.top] == expected.topk(3).indices.tolist()
    assert expected.argsort(descending=True)[result.rank - 1] == 7
    assert logprobs_of(LOGITS, 7, 0).top == []
