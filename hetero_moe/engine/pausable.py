"""Long work that takes turns with its caller, although it is not written as a generator.

The work has a thread, only so that it can stop in the middle of a call. One of the two threads is always waiting.
"""

import enum
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hetero_moe.cancellation import Cancelled


class _Order(enum.Enum):
    RESUME = enum.auto()
    ABANDON = enum.auto()
    CLOSE = enum.auto()


class Pausable:
    """Work that is started while other work is paused runs on top of it, so the later must end first."""

    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[Callable[[], Any] | _Order] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()  # None: paused, or abandoned
        self._turn_ends = math.inf
        threading.Thread(target=self._serve, daemon=True).start()

    def start(self, work: Callable[[], Any], seconds: float = math.inf) -> Any:
        """Returns the work's result, or None if it has paused. Its errors are raised here."""
        return self._take_turn(work, seconds)

    def resume(self, seconds: float) -> Any:
        """As `start`, for the work that paused last."""
        return self._take_turn(_Order.RESUME, seconds)

    def abandon(self) -> None:
        """Unwinds the work that paused last, which frees its memory."""
        self._take_turn(_Order.ABANDON, math.inf)

    def close(self) -> None:
        self._orders.put(_Order.CLOSE)

    def pause_if_due(self) -> None:
        """The work calls this often."""
        if time.monotonic() > self._turn_ends:
            self._results.put(None)
            self._obey()

    def _take_turn(self, order: Callable[[], Any] | _Order, seconds: float) -> Any:
        self._turn_ends = time.monotonic() + seconds
        self._orders.put(order)
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result

    def _serve(self) -> None:
        with suppress(_Closed):
            self._obey()

    def _obey(self) -> None:
        """Runs new work, until it is told to go on with what was paused."""
        while not isinstance(order := self._orders.get(), _Order):
            self._results.put(_outcome(order))
            del order  # or it would keep its inputs for as long as the thread is idle
        if order is not _Order.RESUME:
            raise Cancelled if order is _Order.ABANDON else _Closed


class _Closed(BaseException):
    """Unwinds all of the work."""


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Cancelled:
        return None
    except Exception as error:
        return error
