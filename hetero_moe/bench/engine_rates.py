"""Prefill and decode rates of a loaded engine, beside what this machine's memory and int8 units allow."""

import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import Failure, Request, Sampling
from hetero_moe.errors import InputError
from hetero_moe.planning.ceilings import Ceilings

DECODE_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Result:
    case: str
    tokens_per_s: float
    ceiling_tokens_per_s: float
    bound_by: str


def _timed_steps(engine: Engine, rng: random.Random, requests: int, prompt: int, output: int) -> list[float]:
    """The time of the whole prefill, then that of each decode step."""
    for id in range(requests):
        tokens = [rng.randrange(engine.limits.vocab_size) for _ in range(prompt)]
        engine.add(Request(id, tokens, Sampling(max_tokens=output, temperature=0)))
    times, start = [], time.perf_counter()
    while not engine.is_idle:
        if results := engine.step():
            times.append(time.perf_counter() - start)
            start = time.perf_counter()
        for result in results:
            if isinstance(result, Failure):
                raise InputError(f"{engine.worker.plan.checkpoint.path}: {result.message}")
    return times


def run_cases(
    engine: Engine, ceilings: Ceilings, prompts: list[int], output: int, batches: list[int], rounds: int
) -> Iterator[Result]:
    rng = random.Random(0)

    def result(case: str, rates: list[float], tokens: int, logit_rows: int, context: float) -> Result:
        seconds, bound = ceilings.least(*engine.cost.of(tokens, logit_rows, context))
        return Result(case, statistics.median(rates), tokens / seconds if seconds else math.inf, bound)

    _timed_steps(engine, rng, 1, min(prompts), 1)  # touches the buffers
    for prompt in prompts:
        rates = [prompt / _timed_steps(engine, rng, 1, prompt, 1)[0] for _ in range(rounds)]
        yield result(f"prefill-{prompt}", rates, prompt, 1, prompt / 2)
    for size in batches:
        runs = [_timed_steps(engine, rng, size, DECODE_PROMPT_TOKENS, output + 1)[1:] for _ in range(rounds)]
        rates = [size / statistics.mean(run) for run in runs]
        yield result(f"decode-{size}", rates, size, size, DECODE_PROMPT_TOKENS + output / 2)
