"""Threads for the slow work on requests. A few compute at a time, and one that only waits makes way for another."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

from hetero_moe.errors import BusyError

_MOST_ASIDE = 256

T = TypeVar("T")

_current: ContextVar["Lane | None"] = ContextVar("lane", default=None)


class Lane:
    def __init__(self, width: int) -> None:
        self._threads = ThreadPoolExecutor(width + _MOST_ASIDE)
        self._computing = threading.Semaphore(width)
        self._aside = threading.Semaphore(_MOST_ASIDE)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            _current.set(self)
            with self._computing:
                return work()

        return self._threads.submit(run)

    @contextmanager
    def making_way(self) -> Iterator[None]:
        if not self._aside.acquire(blocking=False):
            raise BusyError("too many requests are waiting for their images")
        self._computing.release()
        try:
            yield
        finally:
            self._computing.acquire()
            self._aside.release()


def standing_aside() -> AbstractContextManager[None]:
    """For work that waits for something else than a core. Outside a lane it does nothing."""
    return lane.making_way() if (lane := _current.get()) else nullcontext()
