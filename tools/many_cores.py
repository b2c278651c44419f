"""How well a model's steps would use a large box: a model on paper, not a measurement.

python -m tools.many_cores CONFIG...

A rehearsal's work is cut for 126 threads on 8 nodes, and each task is timed alone on one core. The pool's dealing and
stealing are then replayed, with each node's threads sharing an eighth of the memory's bandwidth. An op's efficiency is
its time if it were spread perfectly, over its time in that replay. Traffic between nodes is not modelled.
"""

import argparse
import heapq
import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from hetero_moe import _kernels
from hetero_moe.bench.engine_rates import add_requests
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.worker import start_worker
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions

TEAMS = [16] * 6 + [15] * 2  # threads, by node
BYTES_PER_S = 300e9
BARRIER_S = 3e-6  # assumed, for dealing a job and hearing that it is done
REPEATS = 3
LEAST_SHARE = 0.02  # of a step's time, for an op to be listed


class Case(NamedTuple):
    name: str
    requests: int
    depth: int
    tokens: int  # of each prompt; 1 is decode
    layers: int | None  # fewer than the model has, to save time


CASES = [
    Case("decode at 2K", 1, 2048, 1, None),
    Case("decode of 8 at 2K", 8, 2048, 1, 8),
    Case("decode at 128K", 1, 131072, 1, 4),
    Case("prefill of 512", 1, 0, 512, 4),
    Case("prefill of 48 at 16K", 1, 16384, 48, 4),
]


def finishing_times(tasks: list[float], workers: int) -> list[float]:
    """As kernels/runtime/pool.cpp has it: equal runs, and then half of what a worker 1, 2, 4... ahead has left."""
    cuts = [-(-worker * len(tasks) // workers) for worker in range(workers + 1)]
    runs = [deque(tasks[cuts[worker] : cuts[worker + 1]]) for worker in range(workers)]
    # At first, those with tasks of their own are ahead of any thief.
    free, finished = sorted((0.0, not runs[worker], worker) for worker in range(workers)), []
    while free:
        now, _, worker = heapq.heappop(free)
        victims = (runs[(worker + (1 << step)) % workers] for step in range((workers - 1).bit_length()))
        if not runs[worker] and (victim := next(filter(None, victims), None)):
            runs[worker].extendleft([victim.pop() for _ in range((len(victim) + 1) // 2)])
        if runs[worker]:
            heapq.heappush(free, (now + runs[worker].popleft(), False, worker))
        else:
            finished.append(now)
    return finished


def replayed_seconds(seconds: list[list[float]], read_bytes: int) -> float:
    """While more threads are busy than a node's memory can feed, all of them slow down alike."""
    fed_threads = BYTES_PER_S / len(TEAMS) * sum(map(sum, seconds)) / read_bytes if read_bytes else np.inf
    times = []
    for tasks, workers in zip(seconds, TEAMS, strict=True):
        intervals = np.diff([0, *finishing_times(tasks, workers)])
        times.append(intervals @ np.maximum(1, np.arange(workers, 0, -1) / fed_threads))
    return float(max(times))


def traces_of(config: Path, case: Case, context: _kernels.Context) -> Iterator[list[_kernels.TracedJob]]:
    """The same step several times. The first touches the buffers."""
    raw = json.loads(config.read_text())
    text = raw.get("text_config", raw)
    text["max_position_embeddings"] = 1 << 18
    if case.layers:
        text["num_hidden_layers"] = case.layers
        text |= {"first_k_dense_replace": 0} if "first_k_dense_replace" in text else {}
        text |= {"layer_types": text["layer_types"][: case.layers]} if "layer_types" in text else {}
    length = case.depth + case.tokens + 128
    sizes = {"max_model_len": length, "max_num_seqs": case.requests, "kv_cache_tokens": case.requests * (length + 128)}
    options = EngineOptions.model_validate({"speculation": "off", "enable_prefix_caching": False, **sizes})
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(raw, file)
        file.flush()
        with mock.patch("hetero_moe.devices.select.start_kernels", return_value=context):
            engine = Engine(start_worker(EngineConfig(Servable(Path(file.name), rehearsal=options), options)))
    for _ in range(REPEATS):
        add_requests(engine, np.random.default_rng(0), case.requests, case.depth, case.tokens, output=8)
        context.restart_trace()
        engine.step()
        yield context.restart_trace()
        for id in range(case.requests):
            engine.cancel(id)


def report(case: Case, traces: list[list[_kernels.TracedJob]]) -> None:
    """The machine's noise only adds time, so each task counts with the least that it took."""
    ideal: Counter[str] = Counter()
    replayed: Counter[str] = Counter()
    serial: Counter[str] = Counter()
    barriers = 0.0
    for jobs in zip(*traces, strict=False):
        label = jobs[0].label
        serial[label] += min(job.serial_seconds for job in jobs)
        if jobs[0].seconds:
            by_node = zip(*(job.seconds for job in jobs), strict=True)
            seconds = [list(map(min, zip(*repeats, strict=False))) for repeats in by_node]
            ideal[label] += max(sum(map(sum, seconds)) / sum(TEAMS), jobs[0].read_bytes / BYTES_PER_S)
            replayed[label] += replayed_seconds(seconds, jobs[0].read_bytes)
            barriers += BARRIER_S
    total = replayed.total() + serial.total() + barriers
    print(f"  {case.name}, {f'{case.layers} layers' if case.layers else 'whole'}: {1e3 * total:.1f} ms")
    for label, own in replayed.most_common():
        if own >= LEAST_SHARE * total:
            print(f"    {label:22} {own / total:6.1%} of the step, at {ideal[label] / own:4.0%}")
    print(f"    {'barriers, as assumed':22} {barriers / total:6.1%}")
    largest = ", ".join(f"{label} {seconds / total:.1%}" for label, seconds in serial.most_common(5))
    print(f"    {'serial':22} {serial.total() / total:6.1%}: {largest}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)), help="their numbers, from 0")
    arguments = parser.parse_args()
    for config in arguments.configs:
        print(config)
        for case in (CASES[number] for number in arguments.cases):
            cpu = min(os.sched_getaffinity(0))
            context = _kernels.Context([(-1, [cpu] * team) for team in TEAMS], _kernels.supported_isas()[0])
            context.restart_trace()
            report(case, list(traces_of(config, case, context)))


if __name__ == "__main__":
    main()
