"""Hot experts: the card keeps copies of the most used ones, and computes those while the CPU does the rest."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import BankedExperts, kind_of
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import runtime
from hetero_moe.devices.card.traits import MOST_BANK_SLOTS
from hetero_moe.errors import DeviceError
from hetero_moe.experts.hot_set import HotSet
from hetero_moe.experts.trial import Trial


def _pools(layers: list[_kernels.ExpertLayer], slots_a_layer: int) -> list[list[int]]:
    """The layers that share each bank. Where one is too small, each takes layers from all depths."""
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        by_kind[kind_of(layer)].append(index)
    pools = []
    for alike in by_kind.values():
        count = -(-len(alike) // max(1, MOST_BANK_SLOTS // slots_a_layer))
        pools += [alike[first::count] for first in range(count)]
    return pools


class HotExperts:
    def __init__(self, device: CardDevice, layers: list[_kernels.ExpertLayer], slots_a_layer: int, k: int) -> None:
        self._device, self._layers = device, layers
        pools, experts = _pools(layers, slots_a_layer), layers[0].matrices[0].count
        self.hot_set = HotSet(pools, experts, slots_a_layer, k)
        self.of_layer: dict[int, BankedExperts] = {}
        for pool in pools:
            bank = device.new_bank(layers[pool[0]], len(pool) * slots_a_layer)
            for index in pool:
                slots = self.hot_set.slots_of(index)
                device.ring.send(layers[index], list(slots), bank, min(slots.values()))
                self.of_layer[index] = BankedExperts(bank, experts, slots)
                layers[index].leave_out(list(slots))
            self._check(pool[-1], min(k, slots_a_layer))

    def _check(self, index: int, k: int) -> None:
        resident = list(self.hot_set.slots_of(index))
        trial = Trial(self._device, self._layers[index], resident, len(resident), k)
        try:
            trial.check(lambda *operands: self.of_layer[index].submit(*operands)())
        except DeviceError as error:
            raise DeviceError(f"hot experts cannot be used, since {error}; pass --device-experts 0") from None

    def follow_routing(self) -> None:
        """Swaps experts, when the routing calls for it. Call it between steps."""
        if not self.hot_set.is_due(sum(self._layers[0].uses())):
            return
        runtime().enter()
        swaps = self.hot_set.update(np.array([layer.uses() for layer in self._layers]))
        for swap in swaps:
            self._device.ring.send(self._layers[swap.layer], [swap.expert], self.of_layer[swap.layer].bank, swap.slot)
        for index in {layer for swap in swaps for layer in (swap.layer, swap.evicted_layer)}:
            slots = self.hot_set.slots_of(index)
            self.of_layer[index].assign(slots)
            self._layers[index].leave_out(list(slots))
