"""Totals of what the engine's steps have done, and `--profile`'s lines about them."""

import logging
import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from hetero_moe.devices.interface import Device
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.planning.ceilings import Cost

log = logging.getLogger(__name__)

_STEPS_A_REPORT = 100


class Work(NamedTuple):
    steps: float = 0
    tokens: float = 0  # without the drafts that were wrong
    read_bytes: float = 0  # these two as `Cost` reckons them
    macs: float = 0
    seconds: float = 0
    expert_seconds: float = 0
    waiting_seconds: float = 0  # of the device, for the experts
    expert_bytes: float = 0

    def since(self, earlier: "Work") -> "Work":
        return Work(*map(operator.sub, self, earlier))


class Meter:
    def __init__(self, device: Device[Any], cost: Cost, profiled: frozenset[str], shows_routing: bool) -> None:
        """The bytes of experts that a step really reads tell prompts apart, so unless `shows_routing` they are
        estimated from its number of tokens."""
        self._device, self._cost, self._shows_routing = device, cost, shows_routing
        self.totals = {"prefill": Work(), "decode": Work()}  # a step with any prompt tokens is prefill
        self._reported = {phase: Work() for phase in sorted(profiled)}

    @contextmanager
    def step(self, chunks: list[Chunk]) -> Iterator[None]:
        before = self._clocks()
        yield
        counts = [chunk.stop - chunk.start + len(chunk.drafts) for chunk in chunks]
        attended = sum(count * (chunk.start + (count + 1) / 2) for chunk, count in zip(chunks, counts, strict=True))
        rows, kept = sum(counts), sum(max(chunk.stop, chunk.sequence.computed) - chunk.start for chunk in chunks)
        scored = len(chunks) + sum(len(chunk.drafts) for chunk in chunks)
        phase = "decode" if rows == scored else "prefill"
        *times, really_read = map(operator.sub, self._clocks(), before)
        expert_bytes = really_read if self._shows_routing else self._cost.expert_bytes(rows, scored)
        step = 1, kept, *self._cost.of(rows, len(chunks), attended / rows, scored), *times, expert_bytes
        self.totals[phase] = total = Work(*map(operator.add, self.totals[phase], step))
        if phase in self._reported and total.steps - self._reported[phase].steps == _STEPS_A_REPORT:
            self.report()

    def _clocks(self) -> tuple[float, ...]:
        return time.perf_counter(), *self._device.expert_seconds(), self._device.experts.mailbox.bytes

    def report(self) -> None:
        """Covers the steps since the last report. Experts work while the device does, so shares can pass 100%."""
        for phase, earlier in self._reported.items():
            work, self._reported[phase] = self.totals[phase].since(earlier), self.totals[phase]
            if steps := work.steps:
                total, waiting = work.seconds / steps, work.waiting_seconds / steps
                shares = {
                    "device": total - waiting,
                    "experts": work.expert_seconds / steps,
                    "waiting for them": waiting,
                }
                listing = ", ".join(f"{name} {1e3 * each:.2f} ms ({each / total:.0%})" for name, each in shares.items())
                tokens = work.tokens / steps
                log.info("%s: %d steps of %.1f tokens, %.2f ms each: %s", phase, steps, tokens, 1e3 * total, listing)
