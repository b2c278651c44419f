"""Streamed prefill: for a long step, a layer's experts cross the bus a few at a time and are computed on the card."""

import itertools
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import Bank, expert_bytes, kind_of
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import runtime, upload, zeros
from hetero_moe.devices.card.traits import MOST_BANK_SLOTS, TRANSFER_BYTES
from hetero_moe.experts.trial import Trial

_LEAST_TOKENS = 128  # more than a captured step has
_TIMED_TOKENS = 256, 2048


@dataclass
class _Landing:
    bank: Bank
    is_free: Any  # an event, which the card reaches once it has done with the experts that are there


class Streamer:
    """Each kind of layer has two banks: a second stream fills one while the card computes from the other."""

    def __init__(self, device: CardDevice) -> None:
        self.device = device
        self.least_tokens: int | None = None  # in a step that is streamed; None for never
        self._landings: dict[Hashable, list[_Landing]] = {}
        self._copy_stream = runtime().api.Stream()

    def takes(self, tokens: int) -> bool:
        return self.least_tokens is not None and tokens >= self.least_tokens

    def run(self, layer: _kernels.ExpertLayer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The host reads the routing, so that each bankful runs only on its own tokens, and no unused expert is
        sent."""
        landings, chosen = self._landings_for(layer), ids.cpu().numpy().ravel()
        bankful = landings[0].bank.slots
        counts = np.bincount(chosen)
        layer.add_uses(counts.tolist())
        used = np.flatnonzero(counts)
        # The (token, choice) pairs in order of their experts: each one's number, its token, and its expert's slot.
        pairs = chosen.argsort(kind="stable")
        slots = np.repeat(np.arange(len(used)) % bankful, counts[used])
        table = upload(np.stack([pairs, pairs // ids.shape[1], slots]).astype(np.int32))

        total, start = zeros(*x.shape, dtype=torch.float32), 0
        for first, landing in zip(range(0, len(used), bankful), itertools.cycle(landings)):
            experts = used[first : first + bankful]
            self._fill(landing, layer, experts.tolist())
            stop = start + int(counts[experts].sum())
            own_pairs, tokens, own_slots = (table[row, start:stop] for row in range(3))
            own_weights = weights.flatten().index_select(0, own_pairs)
            terms = landing.bank.run(x.index_select(0, tokens), own_slots[:, None], own_weights[:, None])
            landing.is_free = runtime().mark()
            total.index_add_(0, tokens, terms.float())
            start = stop
        return total.to(x.dtype)

    def _fill(self, landing: _Landing, layer: _kernels.ExpertLayer, experts: list[int]) -> None:
        with runtime().api.stream(self._copy_stream):
            landing.is_free.wait(self._copy_stream)
            self.device.ring.send(layer, experts, landing.bank)
            is_filled = runtime().mark()
        is_filled.wait(runtime().stream)

    def free_banks(self) -> None:
        self._landings.clear()

    def _landings_for(self, layer: _kernels.ExpertLayer) -> list[_Landing]:
        if (kind := kind_of(layer)) not in self._landings:
            fitting = TRANSFER_BYTES // 2 // expert_bytes(self.device.card, layer)
            slots = max(1, min(fitting, -(-layer.matrices[0].count // 2), MOST_BANK_SLOTS))
            self._landings[kind] = [_Landing(self.device.new_bank(layer, slots), runtime().mark()) for _ in range(2)]
        return self._landings[kind]


def crossover(cpu_token_seconds: float, streamed_seconds: dict[int, float], most: int) -> int | None:
    """The length from which streaming wins, if it ever does up to `most` tokens. `streamed_seconds` has its time at
    two lengths, and that is taken to be linear in the length."""
    (few, short), (many, long) = sorted(streamed_seconds.items())
    token_seconds = max(0, (long - short) / (many - few))
    if token_seconds >= cpu_token_seconds:
        return None
    fixed_seconds = short - token_seconds * few
    length = max(_LEAST_TOKENS, math.ceil(fixed_seconds / (cpu_token_seconds - token_seconds)))
    return length if length <= most else None


def _seconds(work: Callable[[], object]) -> float:
    """Times the second of two runs, since the first compiles and allocates."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        runtime().stream.synchronize()
    return time.perf_counter() - start


def check_streaming(streamer: Streamer, layer: _kernels.ExpertLayer, k: int) -> None:
    """Raises DeviceError unless every expert of the layer gives on the card what it gives on the CPU."""
    count = layer.matrices[0].count
    trial = Trial(streamer.device, layer, range(count), -(-count // k), k)
    trial.check(partial(streamer.run, trial.layer))


def measure_crossover(streamer: Streamer, layer: _kernels.ExpertLayer, k: int, usual: int, most: int) -> int | None:
    """Under even routing of k experts a token. The CPU takes steps of `usual` tokens."""
    experts, streamed = range(layer.matrices[0].count), {}
    for tokens in _TIMED_TOKENS:
        trial = Trial(streamer.device, layer, experts, tokens, k)
        streamed[tokens] = _seconds(partial(streamer.run, trial.layer, *trial.card_operands()))
    return crossover(_seconds(Trial(streamer.device, layer, experts, usual, k).run_on_cpu) / usual, streamed, most)
