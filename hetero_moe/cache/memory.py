"""One rank's cache memory, as its layers have declared it."""

from typing import Any

from hetero_moe.devices.device import Device
from hetero_moe.devices.ops import KvCache, KvLayout
from hetero_moe.weights.tensor import Bytes


class CacheMemory:
    def __init__(self, device: Device[Any], pages: int) -> None:
        self._device, self._pages = device, pages
        self._caches: list[KvCache] = []

    def allocate(self, layout: KvLayout) -> KvCache:
        self._caches.append(self._device.new_kv_cache(layout, self._pages))
        return self._caches[-1]

    def read_page(self, page: int) -> Bytes:
        """A copy of one page of every layer's cache. Call it between steps."""
        return self._device.read_page(self._caches, page)

    def write_page(self, page: int, data: Bytes) -> None:
        self._device.write_page(self._caches, page, data)
