"""Noticing that a rank has died or hangs. A collective in a captured graph never times out, so nothing else would."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from hetero_moe.errors import printable

_TICK_S = 0.5


class _Beat(NamedTuple):
    number: int = 0
    pulse: int = 0  # changes while the rank gets on
    is_busy: bool = False


class Watch:
    """Each rank posts beats to the rendezvous store, and judges all. Time is counted in ticks, so that a pause of the
    whole host blames nobody."""

    def __init__(self, store: Any, rank: int, size: int, patience_s: float, pulse: Callable[[], int]) -> None:
        self._store, self._rank, self._size, self._pulse = store, rank, size, pulse
        self._patience = round(patience_s / _TICK_S)
        self._beats = [_Beat()] * size
        self._calls, self.is_busy = 0, False
        self._stopped = threading.Event()
        self._post()

    @property
    def pulse(self) -> int:
        return sum(beat.pulse for beat in self._beats)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self._calls, self.is_busy = self._calls + 1, False

    def post_error(self, error: str) -> None:
        with suppress(RuntimeError):
            self._store.set(f"error/{self._rank}", printable(error))

    def start(self, deaths: Callable[[], str | None], on_fault: Callable[[str], None]) -> None:
        """Once all have posted. `on_fault` is called on each tick for as long as there is one."""
        # Two threads, since the store itself may hang.
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._judge, args=(deaths, on_fault), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def posted_error(self) -> str | None:
        with suppress(RuntimeError):  # the store has gone with its host
            for rank in range(self._size):
                if self._store.check([key := f"error/{rank}"]):
                    return f"rank {rank} failed: {self._store.get(key).decode()}"
        return None

    def _post(self) -> None:
        beat = self._beats[self._rank].number + 1, self._pulse() + self._calls, self.is_busy
        self._store.set(f"beat/{self._rank}", json.dumps(beat))

    def _listen(self) -> None:
        with suppress(RuntimeError):
            while not self._stopped.wait(_TICK_S):
                self._post()
                posted = self._store.multi_get([f"beat/{rank}" for rank in range(self._size)])
                self._beats = [_Beat(*json.loads(each)) for each in posted]

    def _judge(self, deaths: Callable[[], str | None], on_fault: Callable[[str], None]) -> None:
        seen, silences, stuck = self._beats, [0] * self._size, 0
        while not self._stopped.wait(_TICK_S):
            before, seen = seen, self._beats
            silences = [
                (ticks + 1) * (a.number == b.number) for ticks, a, b in zip(silences, before, seen, strict=True)
            ]
            busy = [str(rank) for rank, beat in enumerate(seen) if beat.is_busy]
            stuck = (stuck + 1) * (bool(busy) and [each.pulse for each in before] == [each.pulse for each in seen])
            if death := deaths():
                on_fault(self.posted_error() or death)
            elif (ticks := max(silences)) >= self._patience:
                who = "the rendezvous" if silences[self._rank] > ticks / 2 else f"rank {silences.index(ticks)}"
                on_fault(f"{who} has been silent for {ticks * _TICK_S:.0f} s")
            elif stuck >= 1.5 * self._patience:
                on_fault(f"a step has made no progress for {stuck * _TICK_S:.0f} s, on rank {', '.join(busy)}")
