"""Streamed prefill: for a long step, a layer's experts cross the bus a few at a time and are computed on the card."""

import logging
import math
from collections import deque
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import Bank, expert_bytes, kind_of
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.registered import RegisteredTiles
from hetero_moe.devices.card.runtime import runtime, upload, zeros
from hetero_moe.devices.card.traits import LANDINGS, STREAMING_BYTES
from hetero_moe.errors import DeviceError

log = logging.getLogger(__name__)

_LEAST_CPU_COST = 0.5  # of an expert's time on the bus: however few its tokens, the CPU must still read it


@dataclass
class _Landing:
    bank: Bank
    is_free: Any  # an event, which the card reaches once it has done with the experts that are there
    is_filled: Any = None  # likewise, once they have arrived
    experts: list[int] = field(default_factory=list)  # by slot. There are none once they have been used.


def rare_experts(counts: Mapping[int, int], even_count: float) -> list[int]:
    """Those that the CPU should compute while the others cross the bus. `counts` has each expert's tokens, and with
    `even_count` tokens the two ways take equally long. Time is counted in experts sent."""
    rare: list[int] = []
    cpu_time = 0.0
    for expert in sorted(counts, key=counts.__getitem__):
        cpu_time += max(_LEAST_CPU_COST, counts[expert] / even_count)
        bus_time = len(counts) - len(rare) - 1
        if counts[expert] >= even_count or cpu_time > bus_time:
            break
        rare.append(expert)
    return rare


class Streamer:
    """Each kind of layer has a few banks to land in. A second stream fills some while the card computes from others."""

    def __init__(self, device: CardDevice) -> None:
        self.device = device
        self._landings: dict[Hashable, deque[_Landing]] = {}  # the one that is next to be used comes first
        self._copy_stream = runtime().api.Stream()
        self._registered: RegisteredTiles | None = None

    def register(self, layers: Iterable[_kernels.ExpertLayer]) -> None:
        """From now on these layers are sent from where they lie, if the card can take them so."""
        types = self.device.streaming_card.tile_types
        as_stored = [layer for layer in layers if all(matrix.type in types for matrix in layer.matrices)]
        if not as_stored or not runtime().can_register:
            return
        try:
            self._registered = RegisteredTiles(self.device.context, as_stored)
        except DeviceError as error:
            log.warning("streamed prefill: slower, through buffers, since the experts cannot be pinned: %s", error)

    def leaves_cpu_free(self, layer: _kernels.ExpertLayer) -> bool:
        return self._registered is not None and layer in self._registered

    def send_likeliest(self, layer: _kernels.ExpertLayer, held: Container[int]) -> set[int]:
        """Fills the landings before the routing is known, so that the bus works while the card runs the attention.
        Returns those experts. `run` must come next."""
        most_used_first = np.argsort(-np.array(layer.uses()), kind="stable").tolist()
        waiting = deque(expert for expert in most_used_first if expert not in held)
        landings = self._landings_for(layer)
        for landing in landings:
            self._fill(landing, layer, waiting)
        return {expert for landing in landings for expert in landing.experts}

    def run(
        self,
        layer: _kernels.ExpertLayer,
        x: Tensor,
        chosen: NDArray[Any],
        weights: Tensor,
        hot_bank: Bank | None = None,
        hot_slots: Mapping[int, int] | None = None,
    ) -> Tensor:
        """`chosen` is the routing, which the host has read, with -1 for a choice that is computed elsewhere. So each
        bankful runs only on its own tokens, and no expert is sent now that is unused or that `hot_slots` has in
        `hot_bank`. The sum is NaN if an expert cannot be read."""
        landings = self._landings_for(layer)
        bankful = landings[0].bank.slots
        landed = [expert for landing in landings for expert in landing.experts]
        held = hot_slots or {}
        unsent = np.setdiff1d(chosen, [-1, *landed]).tolist()
        hot = [expert for expert in unsent if expert in held]
        waiting = deque(expert for expert in unsent if expert not in held)
        slots = {expert: held[expert] for expert in hot}
        slots |= {expert: slot for landing in landings for slot, expert in enumerate(landing.experts)}
        slots |= {expert: at % bankful for at, expert in enumerate(waiting)}
        sums = _Sums(x, chosen, weights, slots, layer.count)
        for first in range(0, len(hot), bankful):
            assert hot_bank
            sums.add(hot_bank, hot[first : first + bankful])
        is_readable = True
        while any(landing.experts for landing in landings) or waiting:
            landing = landings[0]
            landings.rotate(-1)
            if landing.experts:
                landing.is_filled.wait(runtime().stream)
                sums.add(landing.bank, landing.experts)
                landing.is_free = runtime().mark()
            is_readable &= self._fill(landing, layer, waiting)
        return sums.total.to(x.dtype) if is_readable else x * math.nan

    def _fill(self, landing: _Landing, layer: _kernels.ExpertLayer, waiting: deque[int]) -> bool:
        """Takes a bankful of the waiting experts. If one cannot be read, it drops them all and returns False."""
        landing.experts = [waiting.popleft() for _ in range(min(landing.bank.slots, len(waiting)))]
        if not landing.experts:
            return True
        sender = self._registered if self._registered and layer in self._registered else self.device.ring
        with runtime().api.stream(self._copy_stream):
            landing.is_free.wait(self._copy_stream)
            is_sent = sender.send(layer, landing.experts, landing.bank)
            landing.is_filled = runtime().mark()
        if not is_sent:
            landing.experts = []
            waiting.clear()
        return is_sent

    def _landings_for(self, layer: _kernels.ExpertLayer) -> deque[_Landing]:
        if (kind := kind_of(layer)) not in self._landings:
            card = self.device.streaming_card
            fitting = STREAMING_BYTES // LANDINGS // expert_bytes(card, layer)
            slots = max(1, min(fitting, -(-layer.count // LANDINGS), card.most_bank_slots))
            banks = (self.device.new_bank(layer, slots, card) for _ in range(LANDINGS))
            self._landings[kind] = deque(_Landing(bank, runtime().mark()) for bank in banks)
        return self._landings[kind]


class _Sums:
    """The weighted sum of each token's experts, which are added a bankful at a time."""

    def __init__(self, x: Tensor, chosen: NDArray[Any], weights: Tensor, slots: Mapping[int, int], count: int) -> None:
        """`slots` has each expert's slot, in the order in which they will be added. The layer has `count` experts."""
        order = list(slots)
        turns = np.full(count + 1, len(order))  # the last is for an id of -1, which never has its turn
        turns[order] = range(len(order))
        pair_turns = turns[chosen.ravel()]
        counts = np.bincount(pair_turns, minlength=len(order) + 1)[:-1]
        # Each (token, choice) pair's number, token and slot, in that order too.
        pairs = pair_turns.argsort(kind="stable")[: counts.sum()]
        pair_slots = np.repeat(list(slots.values()), counts)
        self._table = upload(np.stack([pairs, pairs // chosen.shape[1], pair_slots]).astype(np.int32))
        self._counts = dict(zip(order, counts.tolist(), strict=True))
        self._x = x
        self._weights = weights.flatten()
        self._added = 0  # pairs
        self.total = zeros(*x.shape, dtype=torch.float32)

    def add(self, bank: Bank, experts: list[int]) -> None:
        start = self._added
        self._added += sum(self._counts[expert] for expert in experts)
        if self._added == start:
            return
        pairs, tokens, slots = (self._table[row, start : self._added] for row in range(3))
        weights = self._weights.index_select(0, pairs)
        terms = bank.run(self._x.index_select(0, tokens), slots[:, None], weights[:, None])
        self.total.index_add_(0, tokens, terms.float())
