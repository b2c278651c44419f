"""Reports on a running engine, made on another thread than its steps."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.meter import Work
from hetero_moe.host.process import Usage, usage
from hetero_moe.planning.ceilings import Ceilings
from hetero_moe.serving.diagnosis import Diagnosis, diagnose, passing_causes, standing_causes

log = logging.getLogger(__name__)

_WINDOW = 10  # reports in which the engine worked
_ENOUGH_STEPS = 32
_CHANGE_S, _REPEAT_S = 60, 600  # between lines in the log

Binding = Literal["on", "not needed", "denied"]  # of the weights to their NUMA nodes


class Rate(NamedTuple):
    tokens_per_s: float
    ceiling_tokens_per_s: float | None


@dataclass(frozen=True)
class Report:
    pulse: int  # it changes for as long as the engine gets on, even within a step
    running: int
    waiting: int
    pages: dict[str, int]  # held, cached and free
    preemptions: int
    hits: dict[str, int]  # prompt tokens that were not computed, by the tier that had them
    drafted: dict[str, int]  # tokens, by source
    accepted: dict[str, int]
    totals: dict[str, Work]
    usage: Usage
    ceilings: Ceilings
    weights_bytes: int
    expert_uses: list[list[int]]  # by layer: the tokens that have chosen each expert
    numa_binding: Binding
    prefill: Rate | None  # lately
    diagnosis: Diagnosis | None  # of decode, lately


class Monitor:
    def __init__(self, engine: Engine, ceilings: Ceilings) -> None:
        self._engine, self._ceilings = engine, ceilings
        self._worker, isa = engine.worker, engine.device.experts.context.isa
        self._standing = list(standing_causes(self._worker.host, self._worker.threads, isa, engine.runner.graphs > 0))
        self._weights_bytes = engine.plan.footprint.host_weights
        is_bound = min(engine.device.experts.context.bound_nodes) >= 0
        self._numa_binding: Binding = "on" if is_bound else "denied" if self._worker.threads.binds else "not needed"
        start = self._usage()
        self._windows = {phase: deque([(work, start)], _WINDOW) for phase, work in engine.meter.totals.items()}
        self._logged: tuple[bool | None, float, float] = None, -math.inf, 0  # the last verdict, its time and its step

    def report(self) -> Report:
        engine, now = self._engine, self._usage()
        scheduler, pool, totals = engine.scheduler, engine.scheduler.pool, dict(engine.meter.totals)
        for phase, window in self._windows.items():
            if totals[phase] != window[-1][0]:
                window.append((totals[phase], now))
        available, cached, steps = pool.available, pool.idle, int(sum(each.steps for each in totals.values()))
        return Report(
            pulse=engine.device.experts.context.tasks + steps + (self._worker.ranks.pulse if self._worker.ranks else 0),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages={"held": pool.size - available, "cached": cached, "free": available - cached},
            preemptions=scheduler.preemptions,
            hits=dict(scheduler.hits),
            drafted=dict(engine.speculator.drafted),
            accepted=dict(engine.speculator.accepted),
            totals=totals,
            usage=now,
            ceilings=self._ceilings,
            weights_bytes=self._weights_bytes,
            expert_uses=[layer.uses() for layer in engine.device.experts.layers if engine.shows_routing],
            numa_binding=self._numa_binding,
            prefill=self._prefill(),
            diagnosis=self._diagnosis(),
        )

    def log(self, diagnosis: Diagnosis | None) -> None:
        """The first verdict; then one that has changed, or is still low, but seldom and only on new evidence."""
        steps, (was_low, when, earlier) = self._windows["decode"][-1][0].steps, self._logged
        if not diagnosis or steps - earlier < _ENOUGH_STEPS:
            return
        waited = time.monotonic() - when
        if (was_low != diagnosis.is_low and waited > _CHANGE_S) or (was_low and waited > _REPEAT_S):
            log.log(logging.WARNING if diagnosis.is_low else logging.INFO, "%s", diagnosis)
            self._logged = diagnosis.is_low, time.monotonic(), steps

    def _usage(self) -> Usage:
        return usage(self._worker.host, self._worker.threads.cpus)

    def _prefill(self) -> Rate | None:
        window = self._windows["prefill"]
        if not (work := window[-1][0].since(window[0][0])).steps:
            return None
        least, _ = self._ceilings.least(work.read_bytes, work.macs)
        return Rate(work.tokens / work.seconds, work.tokens / least if least else None)

    def _diagnosis(self) -> Diagnosis | None:
        (first, before), (last, after) = self._windows["decode"][0], self._windows["decode"][-1]
        if not (work := last.since(first)).steps:
            return None
        return diagnose(work, self._ceilings, [*passing_causes(before, after, work.steps), *self._standing])
