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
    lead: float
    slot: int  # in the pool of its layer
    layer: int
    expert: int
    evicted_layer: int


class _Pool:
    """Slots that any expert of some layers may take. Those experts are numbered layer by layer."""

    def __init__(self, layers: list[int], experts: int, slots_a_layer: int) -> None:
        self.layers, self._experts = layers, experts
        self._holders = (experts * np.arange(len(layers))[:, None] + np.arange(slots_a_layer)).ravel()  # of each slot

    def slots_of(self, layer: int) -> dict[int, int]:
        (slots,) = np.nonzero(self._holders // self._experts == self.layers.index(layer))
        return dict(zip((self._holders[slots] % self._experts).tolist(), slots.tolist(), strict=True))

    def worthwhile_swaps(self, all_scores: NDArray[np.float64], most: int) -> list[Swap]:
        """Pairs the least used resident with the most used outsider, the second with the second, and so on."""
        scores = all_scores[self.layers].ravel()  # a copy
        resident_scores = scores[self._holders]
        scores[self._holders] = -np.inf
        slots = resident_scores.argsort()[:most]
        outsiders = (-scores).argsort()[: len(slots)]
        swaps = []
        for slot, outsider in zip(slots.tolist(), outsiders.tolist(), strict=True):
            if (lead := scores[outsider] - resident_scores[slot]) > _LEAD:
                layer, evicted_layer = (self.layers[each // self._experts] for each in (outsider, self._holders[slot]))
                swaps.append(Swap(lead, slot, layer, outsider % self._experts, evicted_layer))
        return swaps

    def apply(self, swap: Swap) -> None:
        self._holders[swap.slot] = self.layers.index(swap.layer) * self._experts + swap.expert


class HotSet:
    """The layers of a pool share their slots, so one whose routing is uneven gets more. At first each layer has its
    first experts in a run of slots."""

    def __init__(self, pools: list[list[int]], experts: int, slots_a_layer: int, k: int) -> None:
        """Each token chooses k experts of a layer."""
        self._pools = [_Pool(layers, experts, slots_a_layer) for layers in pools]
        self._pool_of = {layer: pool for pool in self._pools for layer in pool.layers}
        self._scores = np.zeros((len(self._pool_of), experts))  # recent uses, fading with age
        self._counted = np.zeros_like(self._scores)  # the uses that are in the scores already
        self._k = k

    def slots_of(self, layer: int) -> dict[int, int]:
        """The slot of each of its resident experts."""
        return self._pool_of[layer].slots_of(layer)

    def is_due(self, first_layers_uses: int) -> bool:
        return bool(first_layers_uses - self._counted[0].sum() >= _ROUND_TOKENS * self._k)

    def update(self, uses: NDArray[np.int64]) -> list[Swap]:
        """From the [layers, experts] counts since the start. Returns the swaps that it has made: those in which the
        outsider leads by most."""
        most = min(int(self._add_to_scores(uses)) // _TOKENS_A_SWAP, _MOST_SWAPS)
        offers = [swap for pool in self._pools for swap in pool.worthwhile_swaps(self._scores, most)]
        swaps = sorted(offers, reverse=True)[:most]
        for swap in swaps:
            self._pool_of[swap.layer].apply(swap)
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
