"""Streamed prefill: for a long step, a layer's experts cross the bus a few at a time and are computed on the card."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import Bank, activation_of, expert_bytes
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import runtime, upload, zeros
from hetero_moe.devices.card.traits import TRANSFER_BYTES

_LEAST_TOKENS = 128  # more than a captured step has
_TIMED_TOKENS = 256, 2048


class Streamer:
    def __init__(self, device: CardDevice) -> None:
        self.device = device
        self.least_tokens: int | None = None  # in a step that is streamed; None for never
        self._banks: dict[object, Bank] = {}  # layers of the same types and shapes share one

    def takes(self, tokens: int) -> bool:
        return self.least_tokens is not None and tokens >= self.least_tokens

    def run(self, layer: _kernels.ExpertLayer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The host reads the routing, so that each bankful runs only on its own tokens, and no unused expert is
        sent."""
        bank, chosen = self._bank(layer), ids.cpu().numpy().ravel()
        counts = np.bincount(chosen)
        layer.add_uses(counts.tolist())
        used = np.flatnonzero(counts)
        # The (token, choice) pairs in order of their experts: each one's number, its token, and its expert's slot.
        pairs = chosen.argsort(kind="stable")
        slots = np.repeat(np.arange(len(used)) % bank.slots, counts[used])
        table = upload(np.stack([pairs, pairs // ids.shape[1], slots]).astype(np.int32))

        total, start = zeros(*x.shape, dtype=torch.float32), 0
        for first in range(0, len(used), bank.slots):
            experts = used[first : first + bank.slots]
            self.device.ring.send(layer, experts.tolist(), bank)
            stop = start + int(counts[experts].sum())
            own_pairs, tokens, own_slots = (table[row, start:stop] for row in range(3))
            own_weights = weights.flatten().index_select(0, own_pairs)
            terms = bank.run(x.index_select(0, tokens), own_slots[:, None], own_weights[:, None])
            total.index_add_(0, tokens, terms.float())
            start = stop
        return total.to(x.dtype)

    def free_banks(self) -> None:
        self._banks.clear()

    def _bank(self, layer: _kernels.ExpertLayer) -> Bank:
        shapes = ((each.type, each.count, each.rows, each.cols) for each in layer.matrices)
        key = (activation_of(layer), *shapes, *(len(layer.biases(stack)) for stack in range(3)))
        if key not in self._banks:
            slots = min(layer.matrices[0].count, TRANSFER_BYTES // expert_bytes(self.device.card, layer))
            self._banks[key] = self.device.new_bank(layer, max(1, slots))
        return self._banks[key]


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


def measure_crossover(streamer: Streamer, like: _kernels.ExpertLayer, k: int, usual: int, most: int) -> int | None:
    """On one real layer, under even routing of k experts a token. The CPU takes steps of `usual` tokens."""
    gate, up, down = like.matrices
    layer = _kernels.ExpertLayer(gate, up, down, activation=like.activation)  # the same, with counts of its own
    for stack in range(3):
        if len(biases := like.biases(stack)):
            layer.set_biases(stack, biases)
    rng = np.random.default_rng(0)

    def batch(tokens: int) -> list[NDArray[Any]]:
        ids = np.arange(tokens * k, dtype=np.int32).reshape(tokens, k) % gate.count
        return [rng.standard_normal((tokens, gate.cols), np.float32), ids, np.full((tokens, k), 1 / k, np.float32)]

    x, ids, weights = batch(usual)
    graph, mailbox = _kernels.Graph(streamer.device.context), _kernels.Mailbox()
    graph.submit(mailbox, layer, x, ids, weights, np.empty_like(x))
    graph.wait(mailbox)
    streamed = {}
    for tokens in _TIMED_TOKENS:
        x, ids, weights = batch(tokens)
        operands = upload(x, streamer.device.choices.dtype), upload(ids), upload(weights)
        streamed[tokens] = _seconds(partial(streamer.run, layer, *operands))
    return crossover(_seconds(graph.replay) / usual, streamed, most)
