"""What speculation has measured: how often guesses come true, and what verifying them costs."""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable

_BORROWED = 4  # how many trials a prior counts as
_MEMORY = 0.995  # what is left of a count after one more trial
_CONCAVITY = 0.8  # later drafts find more of their experts already read
_HOPE = 0.1  # the cost that is assumed, for one request, until it has been measured
_PLAIN_EVERY = 32  # steps; the yardstick moves with the context's length and the machine's load
_FORGET_EVERY = 256  # steps


class Odds:
    """The chance that a guess of some kind is right. Where it has seen few, it leans on `parent`, or on a prior."""

    def __init__(self, parent: "Odds | None" = None) -> None:
        self._parent = parent
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0, 0))
        return (right + _BORROWED * (self._parent.of(kind, prior) if self._parent else prior)) / (tried + _BORROWED)

    def note(self, kind: Hashable, is_right: bool) -> None:
        right, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = _MEMORY * right + is_right, _MEMORY * tried + 1
        if self._parent:
            self._parent.note(kind, is_right)


class Prices:
    """What drafts add to a step's time, as a share of a plain step of the same requests."""

    def __init__(self) -> None:
        self._batch: Hashable = None
        self._plain: deque[float] = deque(maxlen=5)
        self._steps = self._last_plain = 0
        # The share for one draft, by the number of requests and the bit length of the number of drafts.
        self._samples: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=7))

    def needs_plain_step(self, batch: Hashable) -> bool:
        return batch != self._batch or self._steps - self._last_plain > _PLAIN_EVERY

    def extras(self, requests: int, most: int) -> list[float]:
        """For 1 to `most` drafts. A size that has not been tried is priced as the one below it, so that it will be."""
        unit, units = _HOPE / requests, []
        for size in range(1, most.bit_length() + 1):
            samples = self._samples[requests, size]
            units.append(unit := statistics.median_low([*samples, unit]))
        return [units[count.bit_length() - 1] * count**_CONCAVITY for count in range(1, most + 1)]

    def note(self, batch: Hashable, requests: int, drafts: int, seconds: float) -> None:
        self._steps += 1
        if batch != self._batch:
            self._batch = batch
            self._plain.clear()
        if not drafts:
            self._plain.append(seconds)
            self._last_plain = self._steps
        else:
            extra = max(0, seconds / statistics.median_low(self._plain) - 1)
            self._samples[requests, drafts.bit_length()].append(extra / drafts**_CONCAVITY)
        if self._steps % _FORGET_EVERY == 0:  # or a bad spell would rule a size out for good
            for samples in filter(None, self._samples.values()):
                samples.popleft()
