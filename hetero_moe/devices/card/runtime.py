"""The process's one card: its stream, copies to it, and native callbacks in stream order."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hetero_moe.errors import InputError


class Runtime(ABC):
    device: str  # as torch names it
    has_flags = False  # whether `set_flag` and `wait_for_flag` work
    can_register = False  # likewise, `register` and `unregister`

    def __init__(self, api: Any, card: int) -> None:
        """`api` is torch.cuda or its twin. `card` counts among the visible ones."""
        api.set_device(card)
        self.api = api
        self.card = card
        self.name = str(api.get_device_name(card))
        # Loading, eager steps, capture and replay all use one stream, so they are ordered with no events.
        self.stream = api.Stream()
        self._threads = threading.local()
        self.enter()

    def enter(self) -> None:
        """torch keeps a current card and stream for each thread, and any thread may run a step."""
        if not getattr(self._threads, "has_entered", False):
            self.api.set_device(self.card)
            self.api.set_stream(self.stream)
            self._threads.has_entered = True

    def mark(self) -> Any:
        """An event that is reached once all that is now in the current stream has run."""
        event = self.api.Event()
        event.record(self.api.current_stream())
        return event

    @abstractmethod
    def call_in_stream(self, function: int, argument: int) -> None:
        """The stream stops until the C function has returned. Under capture, the call becomes part of the graph."""

    def set_flag(self, address: int) -> None:
        """The stream writes 1 to a 32-bit word of pinned memory, after all that came before it is visible."""
        raise NotImplementedError

    def wait_for_flag(self, address: int) -> None:
        """The stream stops until that word is 1."""
        raise NotImplementedError

    def register(self, address: int, size: int) -> None:
        """Pins whole pages of ordinary memory, so that a copy from them needs neither the CPU nor a wait."""
        raise NotImplementedError

    def unregister(self, address: int) -> None:
        raise NotImplementedError


def require_cards(api: Any, kind: str, count: int) -> None:
    if not api.is_available():
        raise RuntimeError(f"no {kind} is visible")
    if api.device_count() < count:
        raise InputError(f"{count} ranks need a card each, and {api.device_count()} can be seen")


_started: list[Runtime] = []  # at most one: torch's current card and CANN's callback thread belong to the process


def start_runtime(kind: Callable[[int], Runtime], card: int) -> Runtime:
    if not _started:
        _started.append(kind(card))
    runtime().enter()
    return runtime()


def runtime() -> Runtime:
    return _started[0]


def empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=runtime().device)


def zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=runtime().device)


def upload(values: NDArray[Any] | torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Converted and made contiguous on the host, so that it is one plain copy."""
    tensor = torch.from_numpy(np.array(values)) if isinstance(values, np.ndarray) else values
    return tensor.to(dtype=dtype).contiguous().to(runtime().device)


def upload_bias(bias: NDArray[Any] | None, dtype: torch.dtype) -> torch.Tensor | None:
    """None for zeros too, which exporters write and which would cost an op."""
    return upload(bias, dtype) if bias is not None and bias.any() else None


def pinned(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, pin_memory=True)
