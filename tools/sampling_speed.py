"""The time that one core takes to sample a row of 150,000 logits.

python -m tools.sampling_speed
"""

import statistics
import time

import numpy as np

from hetero_moe import _kernels
from hetero_moe.engine.messages import Sampling
from hetero_moe.engine.sampling.sampler import Sampler, logprobs_of
from hetero_moe.host.threads import start_kernels

VOCABULARY = 150_000
CASES = {
    "greedy": Sampling(temperature=0),
    "top-p": Sampling(temperature=0.7, top_p=0.9),
    "top-p and top-k": Sampling(temperature=0.7, top_p=0.8, top_k=20),
    "top-p and penalties": Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1, presence_penalty=1),
    "top-p under a mask": Sampling(temperature=0.7, top_p=0.9, allowed=tuple(range(0, VOCABULARY, 3))),
    "top-p and 20 logprobs": Sampling(temperature=0.7, top_p=0.9, logprobs=20),
}


def main() -> None:
    context, rng = start_kernels(1), np.random.default_rng(0)
    rows = rng.normal(0, 2.5, (64, VOCABULARY)).astype(np.float32)  # flatter than a model's, which is the harder case
    for name, sampling in CASES.items():
        sampler, times = Sampler(sampling, rng.integers(VOCABULARY, size=10_000).tolist()), []
        for row in [*rows] * 8:
            start = time.perf_counter()
            (token,) = _kernels.sample(context, [sampler.draw(row)])
            sampler.accept(token)
            if sampling.logprobs:
                logprobs_of(context, [(row, token, sampling.logprobs)])
            times.append(time.perf_counter() - start)
        print(f"{name:24}{1e3 * statistics.mean(times):.3f} ms")


if __name__ == "__main__":
    main()
