"""Which experts should also live on the card, judged from the routing so far."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROUND_TOKENS = 16  # between decisions
_HALF_LIFE = 256  # tokens
# A swap crosses the bus, in the time of some eight reads from host memory. So the newcomer must lead by that many uses.
_LEAD = 8
_TOKENS_A_SWAP = 2
_MOST_SWAPS = 512  # between two steps


class Swap(NamedTuple):
    layer: int
    slot: int
    expert: int


class HotSet:
    def __init__(self, layers: int, experts: int, slots: int, k: int) -> None:
        """Each token chooses k experts of a layer."""
        self.resident = np.tile(np.arange(slots), (layers, 1))  # [layers, slots]: the expert in each
        self._scores = np.zeros((layers, experts))  # recent uses, fading with age
        self._counted = np.zeros((layers, experts))  # the uses that are in the scores already
        self._k = k

    def is_due(self, first_layers_uses: int) -> bool:
        return bool(first_layers_uses - self._counted[0].sum() >= _ROUND_TOKENS * self._k)

    def update(self, uses: NDArray[np.int64]) -> list[Swap]:
        """From the [layers, experts] counts since the start. The swaps are already made in `resident`."""
        tokens = self._add_to_scores(uses)
        swaps = self._best_swaps(min(int(tokens) // _TOKENS_A_SWAP, _MOST_SWAPS))
        for layer, slot, expert in swaps:
            self.resident[layer, slot] = expert
        return swaps

    def _add_to_scores(self, uses: NDArray[np.int64]) -> float:
        """Returns how many tokens have come since the last call."""
        new, self._counted = uses - self._counted, uses.astype(float)
        tokens = float(new[0].sum() / self._k)
        kept = 0.5 ** (tokens / _HALF_LIFE)
        # The new uses fade as if they had come one token at a time, so a long prompt weighs no more than its end.
        mean_fading = (1 - kept) * _HALF_LIFE / (np.log(2) * max(tokens, 1))
        self._scores = kept * self._scores + mean_fading * new
        return tokens

    def _best_swaps(self, most: int) -> list[Swap]:
        """In each layer, pairs the least used resident with the most used outsider, the second with the second, and so
        on. Of all pairs, it takes those in which the outsider leads by most."""
        resident_scores = np.take_along_axis(self._scores, self.resident, 1)
        outsider_scores = self._scores.copy()
        np.put_along_axis(outsider_scores, self.resident, -np.inf, 1)
        slots = resident_scores.argsort(1)
        experts = (-outsider_scores).argsort(1)[:, : slots.shape[1]]
        leads = np.take_along_axis(outsider_scores, experts, 1) - np.take_along_axis(resident_scores, slots, 1)
        count = min(most, int((leads > _LEAD).sum()))
        layers, pairs = np.unravel_index((-leads).argsort(None)[:count], leads.shape)
        return [
            Swap(int(layer), int(slots[layer, pair]), int(experts[layer, pair]))
            for layer, pair in zip(layers, pairs, strict=True)
        ]
