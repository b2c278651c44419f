"""The ops that are the same on any card: those in plain torch, and those that are handed off to the CPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.handoff import Handoff
from hetero_moe.devices.card.linear import Linear, Linears, floats_of
from hetero_moe.devices.card.routing import Router
from hetero_moe.devices.card.runtime import upload, upload_bias, zeros
from hetero_moe.devices.ops import Ops, Routing, ShardedNorm
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight


class CardOps(Ops[Tensor]):
    """A tensor may be a strided view, and one from `split` may keep an axis for its heads."""

    def __init__(self, choices: OpChoices, handoff: Handoff, linears: Linears) -> None:
        self._choices, self._handoff, self._linears = choices, handoff, linears

    def load_embedding(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        if weight.on_host:
            return self._handoff.wrap(self._handoff.cpu.ops.load_embedding(weight))
        table = upload(floats_of(weight, self._choices.dtype))
        return lambda ids: table.index_select(0, ids)

    def load_linear(self, weight: Weight) -> Linear:
        if weight.on_host:
            return self._handoff.wrap(self._handoff.cpu.ops.load_linear(weight))
        return self._linears.load([weight])

    def load_projections(self, weights: Sequence[Weight]) -> Callable[[Tensor], list[Tensor]]:
        if len(weights) > 1 and (joined := self._load_joined(weights)):
            widths = [weight.main.rows for weight in weights]
            return lambda x: self.split(joined(x), widths)
        linears = [self.load_linear(weight) for weight in weights]
        return lambda x: [linear(x) for linear in linears]

    def load_swiglu(self, gate: Weight, up: Weight) -> Callable[[Tensor], Tensor]:
        if joined := self._load_joined([gate, up]):
            return lambda x: self._swiglu(joined(x))
        project = self.load_projections([gate, up])
        return lambda x: self._swiglu(self.concat(project(x)))

    def _load_joined(self, weights: Sequence[Weight]) -> Linear | None:
        can_join = not any(weight.on_host for weight in weights) and self._linears.can_join(weights)
        return self._linears.load(weights) if can_join else None

    def _swiglu(self, both: Tensor) -> Tensor:
        return unfused_swiglu(both)

    def load_sharded_norm(self, weight: Weight, epsilon: float) -> ShardedNorm[Tensor]:
        return UnfusedNorm(weight, epsilon, self._choices.dtype)

    def load_rotary(self, frequencies: Floats, gain: float, positions: int) -> Callable[[Tensor], Tensor]:
        """Angles are [2, tokens, rotary dim]: cosines, then sines. They come from a table made on the host, so that
        nothing depends on the card's cosine of a hundred thousand radians."""
        angles = np.arange(positions, dtype=np.float32)[:, None] * frequencies  # in float32, as models are trained
        halves = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)]) * gain).to(self._choices.dtype)
        table = upload(halves.repeat(1, 1, 2))
        return lambda at: table.index_select(1, at)

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return Router(rule, bias)

    def split(self, x: Tensor, widths: Sequence[int], heads: int = 1) -> list[Tensor]:
        by_head = x if heads == 1 else x.view(len(x), heads, -1)
        return list(torch.split(by_head, list(widths), -1))

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return torch.cat([part.view(len(part), heads, -1) for part in parts], -1).flatten(1)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def zeros(self, rows_of: Tensor, width: int) -> Tensor:
        return zeros(len(rows_of), width, dtype=self._choices.dtype)


class UnfusedNorm(ShardedNorm[Tensor]):
    def __init__(self, weight: Weight, epsilon: float, dtype: torch.dtype) -> None:
        self.gamma, self.bias = upload(weight.main.floats(), dtype), upload_bias(weight.bias(), dtype)
        self.epsilon = epsilon

    def mean_square(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * wide).mean(-1, keepdim=True)

    def __call__(self, x: Tensor, mean_square: Tensor) -> Tensor:
        normed = (x.float() * (mean_square + self.epsilon).rsqrt()).to(x.dtype) * self.gamma
        return normed if self.bias is None else normed + self.bias


def unfused_swiglu(both: Tensor) -> Tensor:
    """Each row is the gate's values, then the up projection's."""
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
