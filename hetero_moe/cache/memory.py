"""One rank's cache memory, as its layers have declared it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from hetero_moe.devices.caches import KvCache, KvLayout, StateCache, StateLayout
from hetero_moe.devices.device import Device
from hetero_moe.weights.tensor import Bytes

Unit = Literal["page", "window page", "state"]


class CacheSizes(NamedTuple):
    pages: int
    state_slots: int = 1  # the running sequences' own, and the snapshots
    draft_logs: int = 0
    window_pages: int = 0


class CacheMemory:
    def __init__(self, device: Device[Any], sizes: CacheSizes, kv_cache_bits: int = 16) -> None:
        self._device = device
        self._sizes = sizes
        self._kv_cache_bits = kv_cache_bits
        self._paged: dict[Unit, list[KvCache]] = {"page": [], "window page": []}
        self._states: list[StateCache] = []

    def allocate_pages(self, layout: KvLayout) -> KvCache:
        pages = self._sizes.window_pages if layout.frees_pages else self._sizes.pages
        cache = self._device.new_kv_cache(layout.with_bits(self._kv_cache_bits), pages)
        self._paged["window page" if layout.frees_pages else "page"].append(cache)
        return cache

    def allocate_states(self, layout: StateLayout) -> StateCache:
        self._states.append(self._device.new_state_cache(layout, self._sizes.state_slots, self._sizes.draft_logs))
        return self._states[-1]

    def read(self, unit: Unit, number: int) -> Bytes:
        """A copy of that page or slot of every layer's cache. Call it between steps."""
        if caches := self._paged.get(unit):
            return self._device.read_page(caches, number)
        if unit == "state" and self._states:
            return self._device.read_state(self._states, number)
        return np.empty(0, np.uint8)  # a stage of a pipeline may have no layer of that kind

    def write(self, unit: Unit, number: int, data: Bytes) -> None:
        if caches := self._paged.get(unit):
            self._device.write_page(caches, number, data)
        elif unit == "state" and self._states:
            self._device.write_state(self._states, number, data)
