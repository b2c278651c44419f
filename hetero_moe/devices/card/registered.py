"""Sending experts straight from the CPU's tiles, once the driver has pinned those where they lie.

The ring makes the CPU read each byte and write it again before the bus reads it. A desktop's memory cannot do that at
the bus's rate.
"""

import mmap
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import Bank, places_of
from hetero_moe.devices.card.runtime import pinned, runtime
from hetero_moe.errors import DeviceError
from hetero_moe.weights.tensor import Bytes


def page_ranges(arrays: Iterable[Bytes]) -> list[range]:
    """The addresses of the arrays' pages. Arrays that share a page are joined, since no page may be pinned twice."""
    ranges: list[range] = []
    for address, size in sorted((array.ctypes.data, array.nbytes) for array in arrays if array.nbytes):
        start = address - address % mmap.PAGESIZE
        stop = address + size + -(address + size) % mmap.PAGESIZE
        if ranges and start < ranges[-1].stop:
            earlier = ranges.pop()
            start = earlier.start
            stop = max(stop, earlier.stop)
        ranges.append(range(start, stop))
    return ranges


class RegisteredTiles:
    def __init__(self, context: _kernels.Context, layers: Iterable[_kernels.ExpertLayer]) -> None:
        """All of the layers' experts must stay in memory for good. Raises DeviceError if the driver refuses."""
        self._places = {layer: _all_places(context, layer) for layer in layers}
        self._shards = {
            matrix: [matrix.shard(node) for node in range(context.nodes)]
            for layer in self._places
            for matrix in layer.matrices
        }
        starts: list[int] = []
        self.release = weakref.finalize(self, _unregister, starts, self._shards)
        self.release.atexit = False  # the driver may be gone by then
        try:
            for pages in page_ranges(shard for shards in self._shards.values() for shard in shards):
                runtime().register(pages.start, len(pages))
                starts.append(pages.start)
        except DeviceError:
            self.release()
            raise

    def __contains__(self, layer: _kernels.ExpertLayer) -> bool:
        return layer in self._places

    def send(self, layer: _kernels.ExpertLayer, experts: Sequence[int], bank: Bank, slot: int = 0) -> bool:
        """As `Ring.send`. It neither waits nor uses the CPU's threads."""
        places = [self._places[layer][expert] for expert in experts]
        slots = slice(slot, slot + len(experts))
        for number, (matrix, stack) in enumerate(zip(layer.matrices, bank.stacks, strict=True)):
            start = 0
            for shard in self._shards[matrix]:
                stop = start + shard.shape[1]
                for target, place in zip(stack.data[slots, start:stop], places, strict=True):
                    target.copy_(torch.from_numpy(shard[place]), non_blocking=True)
                start = stop
            if stack.biases is not None:
                biases = pinned(len(experts) * matrix.rows, torch.float32).view(len(experts), -1)
                np.take(layer.biases(number).reshape(layer.count, -1), experts, 0, biases.numpy())
                stack.biases[slots].copy_(biases, non_blocking=True)
        return True


def _all_places(context: _kernels.Context, layer: _kernels.ExpertLayer) -> list[int]:
    places = [place for expert in range(layer.count) for place in places_of(context, layer, [expert])]
    if len(places) < layer.count:
        raise DeviceError("an expert cannot be read")
    return places


def _unregister(starts: list[int], kept_alive: object) -> None:
    runtime().api.synchronize()
    for start in starts:
        runtime().unregister(start)
