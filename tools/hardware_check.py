"""The whole check of a card, on synthetic weights at DeepSeek-V3's layer size. It downloads nothing.

python tools/hardware_check.py [cuda|npu]

It needs about 25 GB of host memory and 12 GB on the card.
"""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from hetero_moe.bench.selftest import TOLERANCE, handoff_seconds
from hetero_moe.bench.synthetic import small_model
from hetero_moe.cache.memory import CacheSizes
from hetero_moe.cache.sequence import Sequence
from hetero_moe.devices.cpu.device import CpuDevice
from hetero_moe.devices.ops import pages_for
from hetero_moe.devices.select import open_device
from hetero_moe.engine.loading import load_model
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.experts.offload import HostLayer
from hetero_moe.experts.select import experts_for
from hetero_moe.options import EngineOptions
from hetero_moe.placement.parallel import ALONE
from hetero_moe.planning.placement import place

DEEPSEEK = {
    "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "moe_intermediate_size": 2048,
    "num_hidden_layers": 3, "first_k_dense_replace": 0, "max_position_embeddings": 8192,
}  # fmt: skip
Verdict = tuple[bool, str]


def seconds(work: Callable[[], object], rounds: int) -> float:
    work()
    clocks = [time.perf_counter()]
    for _ in range(rounds):
        work()
        clocks.append(time.perf_counter())
    return statistics.median(np.diff(clocks))


def errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def agreement(captured: Runner[Any], eager: Runner[Any], text: Sequence, want: np.ndarray, steps: int) -> Verdict:
    """The text is decoded over and over. A stale buffer or a lost wait would show as bits that differ."""
    unequal, found = 0, np.empty(steps)
    for step in range(steps):
        chunks = [Chunk(text, at := step % len(want), at + 1)]
        got = captured.run(chunks).logits.copy()
        unequal += not np.array_equal(got, eager.run(chunks).logits)
        found[step] = errors(got[0], want[at])
    median = np.median(found)
    report = f"{steps} steps: {unequal} differ from eager; from the CPU, {median:.2%} (at worst {found.max():.2%})"
    return not unequal and median < TOLERANCE, report


def overlap(captured: Runner[Any], text: Sequence, rounds: int) -> Verdict:
    """The card's own time is that of a graph whose experts answer with their input."""

    def decoding(runner: Runner[Any]) -> Callable[[], None]:
        places = iter(range(rounds + 1))  # each token has experts of its own, so none come from the CPU's cache
        return lambda: runner.run([Chunk(text, at := next(places), at + 1)])

    device = captured.model.device
    before = device.expert_totals().working_seconds
    step = seconds(decoding(captured), rounds)
    experts = (device.expert_totals().working_seconds - before) / (rounds + 1)
    with mock.patch.object(HostLayer, "submit", lambda _, x, *routing: lambda: x):
        alone = seconds(decoding(Runner(captured.model, graphs=1)), rounds)
    report = f"a decode step takes {1e3 * step:.2f} ms: card {1e3 * alone:.2f}, experts {1e3 * experts:.2f}"
    return step <= 1.1 * (alone + experts), f"{report} (target: within 10% of their sum)"


def streaming(runner: Runner[Any], text: Sequence) -> Iterator[Verdict]:
    length, logits, times = len(text.tokens), [], []
    for step, least in [(512, None), (length, 2)]:
        runner.model.experts.stream_from(least)
        chunks = [Chunk(text, at, min(length, at + step)) for at in range(0, length, step)]
        times.append(seconds(lambda chunks=chunks: [runner.run([chunk]) for chunk in chunks], 1))
        scored = Sequence(0, text.tokens, True, pages=text.pages)
        logits.append(runner.run([Chunk(scored, max(0, length - 128), length)]).logits.copy())
    error = np.median(errors(logits[1], logits[0]))
    yield error < TOLERANCE, f"streamed prefill differs from the CPU experts' by {error:.2%}"
    report = f"{length} tokens: {times[1]:.2f} s streamed, {times[0]:.2f} s on the CPU, {times[0] / times[1]:.1f}x"
    crossover = runner.model.experts.choose_streaming(512, length)
    yield times[0] >= 5 * times[1], f"{report} (target: 5x); it would begin at {crossover}"


def check(options: EngineOptions, sizes: dict[str, int], steps: int, prompt: int) -> Iterator[Verdict]:
    device = open_device(options)
    print(device.describe(), flush=True)
    context, pages, cycle = device.context, pages_for(prompt), min(500, steps)
    checkpoint, tokens = small_model("DeepSeek", context, **sizes), np.random.default_rng(0).integers(512, size=prompt)
    text, scored = (Sequence(0, tokens.tolist(), all, pages=list(range(pages))) for all in (False, True))
    cpu = CpuDevice(context)
    reference = Runner(load_model(experts_for(cpu), checkpoint, CacheSizes(pages), prompt), graphs=0)
    want = reference.run([Chunk(scored, 0, cycle)]).logits.copy()
    del cpu, reference
    gc.collect()

    placed = place(checkpoint, options, ALONE, device.card, context)
    model = load_model(experts_for(device), placed, CacheSizes(pages), prompt)
    captured, eager = (Runner(model, graphs) for graphs in (1, 0))
    yield agreement(captured, eager, scored, want, steps)
    yield overlap(captured, scored, cycle - 1)
    yield from streaming(eager, text)
    trip = handoff_seconds(device)
    yield trip < 30e-6, f"a hand-off's round trip costs {1e6 * trip:.0f} µs (target: 30)"


def main(name: str) -> bool:
    start = time.monotonic()
    passed = subprocess.run([sys.executable, "-m", "hetero_moe", "selftest", "--device", name]).returncode == 0
    for holds, report in check(EngineOptions(device=name, watchdog_timeout=60), DEEPSEEK, 10_000, 8192):
        print("ok  " if holds else "FAIL", report, flush=True)
        passed &= bool(holds)
    print(f"{time.monotonic() - start:.0f} s in all")
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1] if len(sys.argv) > 1 else "cuda"))
