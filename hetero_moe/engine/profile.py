"""`--profile`: where a step's time goes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hetero_moe.devices.interface import Device

log = logging.getLogger(__name__)

_STEPS_A_REPORT = 100


class Profile:
    def __init__(self, device: Device[Any], phases: frozenset[str]) -> None:
        self._device = device
        self._sums = {phase: np.zeros(5) for phase in sorted(phases)}  # steps, tokens; seconds in all, working, waiting

    @contextmanager
    def step(self, phase: str, tokens: int) -> Iterator[None]:
        if phase not in self._sums:
            yield
            return
        before = self._clocks()
        yield
        self._sums[phase] += [1, tokens, *self._clocks() - before]
        if self._sums[phase][0] == _STEPS_A_REPORT:
            self.report()

    def _clocks(self) -> Any:
        return np.array([time.perf_counter(), *self._device.expert_seconds()])

    def report(self) -> None:
        """Covers the steps since the last report. Experts work while the device does, so shares can pass 100%."""
        for phase, sums in self._sums.items():
            if steps := sums[0]:
                tokens, total, working, waiting = sums[1:] / steps
                shares = {"device": total - waiting, "experts": working, "waiting for them": waiting}
                listing = ", ".join(f"{name} {1e3 * each:.2f} ms ({each / total:.0%})" for name, each in shares.items())
                log.info("%s: %d steps of %.1f tokens, %.2f ms each: %s", phase, steps, tokens, 1e3 * total, listing)
                sums[:] = 0
