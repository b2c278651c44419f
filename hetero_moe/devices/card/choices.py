"""Which form of each op a card uses, and why not the fastest where it does not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch

from hetero_moe.devices.card.runtime import runtime
from hetero_moe.options import DeviceOptions


@dataclass
class OpChoices:
    dtype: torch.dtype  # of activations
    avoided: frozenset[str]  # --plain-ops
    slow_routes: list[str] = field(default_factory=list)  # for the start-up report
    can_capture: bool = True
    _trials: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, options: DeviceOptions) -> Self:
        return cls(torch.float16 if options.dtype in ("float16", "half") else torch.bfloat16, options.plain_ops)

    def uses_fused(self, op: str, fits: bool = True, misfit: str = "") -> bool:
        """Whether to use a vendor's op. `misfit` names what lies outside its limits, if it does not fit."""
        if fits and op not in self.avoided:
            return True
        self.note_slow_route(f"unfused torch ops for {op} ({'--plain-ops' if fits else misfit})")
        return False

    def passes_trial(self, name: str, call: Callable[[], object]) -> bool:
        """For an op that only some releases have, or take at these sizes. The installed one is asked, once a name."""
        if name not in self._trials:
            try:
                call()
                runtime().stream.synchronize()
                self._trials[name] = True
            except RuntimeError:
                self._trials[name] = False
        return self._trials[name]

    def note_slow_route(self, route: str) -> None:
        if route not in self.slow_routes:
            self.slow_routes.append(route)
