"""Prefill and decode rates of a loaded engine, beside what this machine's memory and int8 units allow."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import Failure, Request, Sampling
from hetero_moe.errors import InputError
from hetero_moe.planning.ceilings import CeilingMeter

DECODE_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Result:
    case: str
    tokens: int  # in a step
    seconds: float
    read_bytes: float
    macs: float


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
    engine: Engine, meter: CeilingMeter, prompts: list[int], output: int, batches: list[int], rounds: int
) -> Iterator[Result]:
    """The ceilings are measured again before each round."""
    rng = random.Random(0)

    def median_seconds(requests: int, prompt: int, output: int) -> float:
        times = []
        for _ in range(rounds):
            meter.measure()
            prefill, *decode = _timed_steps(engine, rng, requests, prompt, output + 1)
            times.append(statistics.mean(decode) if output else prefill)
        return statistics.median(times)

    def result(case: str, seconds: float, tokens: int, logit_rows: int, context: float) -> Result:
        read, macs = engine.cost.of(tokens, logit_rows, context)
        meter.note(read / seconds, macs / seconds)
        return Result(case, tokens, seconds, read, macs)

    _timed_steps(engine, rng, 1, min(prompts), 1)  # touches the buffers
    for prompt in prompts:
        yield result(f"prefill-{prompt}", median_seconds(1, prompt, 0), prompt, 1, prompt / 2)
    for size in batches:
        seconds = median_seconds(size, DECODE_PROMPT_TOKENS, output)
        yield result(f"decode-{size}", seconds, size, size, DECODE_PROMPT_TOKENS + output / 2)
