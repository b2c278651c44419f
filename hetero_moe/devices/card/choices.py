"""Which form of each op a card uses, and why not the fastest where it does not."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hetero_moe.devices.card.runtime import runtime
from hetero_moe.options import DeviceOptions

log = logging.getLogger(__name__)

# Of a result's norm. Rounding to bfloat16 or int8 costs up to 2%, and a wrong op gives tens of percent.
TOLERANCE = 0.05

Trial = Callable[[], Sequence[Tensor]]  # it loads an op under the present choices, and runs it on the same inputs


@dataclass
class OpChoices:
    checks_values = True

    dtype: torch.dtype  # of activations
    avoided: dict[str, str]  # the ops of options.FUSED_OPS that run unfused, each with the reason
    slow_routes: list[str] = field(default_factory=list)  # for the start-up report
    can_capture: bool = True
    _probes: dict[str, bool] = field(default_factory=dict)
    _checked: set[Hashable] = field(default_factory=set)
    _used_in_trial: set[str] | None = None

    @classmethod
    def of(cls, options: DeviceOptions) -> Self:
        dtype = torch.float16 if options.dtype in ("float16", "half") else torch.bfloat16
        return cls(dtype, dict.fromkeys(options.plain_ops, "--plain-ops"))

    @property
    def is_in_trial(self) -> bool:
        return self._used_in_trial is not None

    def uses_fused(self, op: str, fits: bool = True, misfit: str = "") -> bool:
        """Whether to use an op's fused form. `misfit` names what lies outside its limits, if it does not fit."""
        if fits and op not in self.avoided:
            if self._used_in_trial is not None and op != "matmul":  # it decides the memory, and has its own check
                self._used_in_trial.add(op)
            return True
        self.note_unfused(op, self.avoided[op] if fits else misfit)
        return False

    def note_unfused(self, op: str, reason: str) -> None:
        self.note_slow_route(f"unfused torch ops for {op} ({reason})")

    def is_available(self, name: str, call: Callable[[], object]) -> bool:
        """For an op that only some releases have, or take at these sizes. The installed one is asked, once a name."""
        if name not in self._probes:
            try:
                call()
                runtime().stream.synchronize()
                self._probes[name] = True
            except RuntimeError:
                self._probes[name] = False
        return self._probes[name]

    def is_due(self, key: Hashable) -> bool:
        """Whether the check with this key should be made now. It says so once."""
        if not self.checks_values or self.is_in_trial or key in self._checked:
            return False
        self._checked.add(key)
        return True

    def check(self, key: Hashable, trial: Trial, tolerance: float = TOLERANCE) -> None:
        """Compares the fused ops that a trial uses with their unfused forms, and drops those that differ."""
        if not self.is_due(key):
            return
        got, used = self._attempt(trial, avoiding=())
        if not used:
            return
        wanted, _ = self._attempt(trial, avoiding=used)
        if isinstance(wanted, Exception):
            log.warning("the fused %s is unchecked: its unfused form cannot run, since %s", min(used), _raised(wanted))
            return
        if not (fault := fault_of(got, wanted, tolerance)):
            return
        narrowest_first = sorted(used, key=len, reverse=True)  # norm-quant before norm
        cures = (op for op in narrowest_first if not fault_of(self._attempt(trial, [op])[0], wanted, tolerance))
        culprit = next(cures, None)
        for op in [culprit] if culprit else sorted(used):
            log.warning("the fused %s is not used, since %s. Please send us `hetero-moe report`", op, fault)
            self.avoided[op] = "it failed its check"

    def _attempt(self, trial: Trial, avoiding: Iterable[str]) -> tuple[list[Tensor] | Exception, set[str]]:
        """Returns the trial's results on the host, and the fused ops that it used. It leaves no other trace."""
        before = self.avoided, self.slow_routes, self.can_capture
        self.avoided = self.avoided | dict.fromkeys(avoiding, "")
        self.slow_routes = []
        used = self._used_in_trial = set()
        try:
            return [result.contiguous().cpu() for result in trial()], used
        except Exception as error:  # Triton's compilers raise errors of many kinds
            return error, used
        finally:
            self.avoided, self.slow_routes, self.can_capture = before
            self._used_in_trial = None

    def note_slow_route(self, route: str) -> None:
        if route not in self.slow_routes:
            self.slow_routes.append(route)


def _raised(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return f"it raised {type(error).__name__}: {first_line}"


def fault_of(got: Sequence[Tensor] | Exception, wanted: Sequence[Tensor], tolerance: float = TOLERANCE) -> str | None:
    """All are on the host."""
    if isinstance(got, Exception):
        return _raised(got)
    for result, reference in zip(got, wanted, strict=True):
        difference = (result.double().flatten() - reference.double().flatten()).norm()
        if not difference <= tolerance * (size := reference.double().norm()):  # NaN fails too
            return f"its results differ from the unfused form's by {float(difference / size):.0%}"
    return None
