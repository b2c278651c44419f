"""Streamed prefill: for a long step, a layer's experts cross the bus a few at a time and are computed on the card."""

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import Bank, expert_bytes, kind_of
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import runtime, upload, zeros
from hetero_moe.devices.card.traits import TRANSFER_BYTES


@dataclass
class _Landing:
    bank: Bank
    is_free: Any  # an event, which the card reaches once it has done with the experts that are there


class Streamer:
    """Each kind of layer has two banks: a second stream fills one while the card computes from the other."""

    def __init__(self, device: CardDevice) -> None:
        self.device = device
        self._landings: dict[Hashable, list[_Landing]] = {}
        self._copy_stream = runtime().api.Stream()

    def run(
        self,
        layer: _kernels.ExpertLayer,
        x: Tensor,
        chosen: NDArray[Any],
        weights: Tensor,
        hot_bank: Bank | None = None,
        hot_slots: Mapping[int, int] | None = None,
    ) -> Tensor:
        """`chosen` is the routing, which the host has read. So each bankful runs only on its own tokens, and no expert
        is sent that is unused or that `hot_slots` has in `hot_bank`. The sum is NaN if an expert cannot be read."""
        landings = self._landings_for(layer)
        held = hot_slots or {}
        bankful = landings[0].bank.slots
        counts = np.bincount(chosen.ravel(), minlength=layer.count)
        used = np.flatnonzero(counts).tolist()
        hot = [expert for expert in used if expert in held]
        sent = [expert for expert in used if expert not in held]
        # The (token, choice) pairs in the order in which their experts run: each one's number, token and slot.
        order = hot + sent
        turns = np.zeros(layer.count, int)
        turns[order] = range(len(order))
        pairs = turns[chosen.ravel()].argsort(kind="stable")
        slots = np.repeat([held[expert] for expert in hot] + [at % bankful for at in range(len(sent))], counts[order])
        table = upload(np.stack([pairs, pairs // chosen.shape[1], slots]).astype(np.int32))
        total = zeros(*x.shape, dtype=torch.float32)
        start = 0

        def add(bank: Bank, experts: list[int]) -> None:
            nonlocal start
            stop = start + int(counts[experts].sum())
            own_pairs, tokens, own_slots = (table[row, start:stop] for row in range(3))
            own_weights = weights.flatten().index_select(0, own_pairs)
            terms = bank.run(x.index_select(0, tokens), own_slots[:, None], own_weights[:, None])
            total.index_add_(0, tokens, terms.float())
            start = stop

        for first in range(0, len(hot), bankful):
            assert hot_bank
            add(hot_bank, hot[first : first + bankful])
        for first, landing in zip(range(0, len(sent), bankful), itertools.cycle(landings)):
            if not self._fill(landing, layer, sent[first : first + bankful]):
                return x * math.nan
            add(landing.bank, sent[first : first + bankful])
            landing.is_free = runtime().mark()
        return total.to(x.dtype)

    def _fill(self, landing: _Landing, layer: _kernels.ExpertLayer, experts: list[int]) -> bool:
        with runtime().api.stream(self._copy_stream):
            landing.is_free.wait(self._copy_stream)
            is_sent = self.device.ring.send(layer, experts, landing.bank)
            is_filled = runtime().mark()
        is_filled.wait(runtime().stream)
        return is_sent

    def _landings_for(self, layer: _kernels.ExpertLayer) -> list[_Landing]:
        if (kind := kind_of(layer)) not in self._landings:
            fitting = TRANSFER_BYTES // 2 // expert_bytes(self.device.card, layer)
            slots = max(1, min(fitting, -(-layer.count // 2), self.device.card.most_bank_slots))
            self._landings[kind] = [_Landing(self.device.new_bank(layer, slots), runtime().mark()) for _ in range(2)]
        return self._landings[kind]
