"""When experts move to a card's slots. It needs no card, so it can be replayed on a trace."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe import _kernels

# A move crosses the bus, in the time of some seven reads from host memory, and a score holds for some 70 tokens. So a
# newcomer must lead by a tenth of the tokens.
_LEAD = 0.1
_ROUND_TOKENS = 16  # between decisions
_MOVED_SHARE = 1 / 16  # of the bytes of experts that a round's tokens have read: the most that may move after it


class MoveBudget:
    """A prompt earns enough to fill the whole card, and a round of decode a few moves for each layer."""

    def __init__(self, token_bytes: int) -> None:
        """`token_bytes` are those of the experts that one token chooses."""
        self._token_bytes = token_bytes
        self._tokens = 0

    @property
    def is_due(self) -> bool:
        return self._tokens >= _ROUND_TOKENS

    @property
    def bytes(self) -> float:
        return _MOVED_SHARE * self._tokens * self._token_bytes

    def earn(self, tokens: int) -> None:
        self._tokens += tokens

    def reset(self) -> None:
        self._tokens = 0


def admit_best(
    tier: _kernels.Tier, ranking: _kernels.Ranking, candidates: NDArray[Any], most: int
) -> Iterator[tuple[int, int, int]]:
    """Yields each admitted key, with its slot and the key that it has evicted, or -1. The hottest come first."""
    scores = ranking.scores()
    outsiders = np.setdiff1d(candidates[scores[candidates] > 0], tier.holders())
    for key in outsiders[np.argsort(-scores[outsiders], kind="stable")[:most]].tolist():
        slot, evicted = tier.admit(key, _LEAD)
        if slot < 0:
            return
        yield key, slot, evicted
