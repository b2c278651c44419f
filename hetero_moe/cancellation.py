"""Stopping work on a thread once nobody wants its result. A thread cannot be killed, so long loops ask."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler takes it for a fault of the request."""


def cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Runs `work`, which raises Cancelled soon after the event is set."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise Cancelled
