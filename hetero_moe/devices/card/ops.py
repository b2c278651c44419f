"""The ops that are the same on any card: those in plain torch, and those that are handed off to the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hetero_moe.devices.caches import KvCache, StateCache
from hetero_moe.devices.card import streams
from hetero_moe.devices.card.activation import activate
from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.gathered import AttentionMerge
from hetero_moe.devices.card.handoff import Handoff
from hetero_moe.devices.card.linear import Form, Linear, Linears, floats_of
from hetero_moe.devices.card.pooling import Pooling, Store
from hetero_moe.devices.card.recurrent import CausalConv, DeltaRule
from hetero_moe.devices.card.routing import Router, TokenRouter
from hetero_moe.devices.card.runtime import upload, upload_bias, zeros
from hetero_moe.devices.card.states import StepParts
from hetero_moe.devices.ops import SILU_GATED, Attended, DeltaHeads, Ops, Routing, ShardedNorm, Swiglu
from hetero_moe.devices.step import Step
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight


class CardOps(Ops[Tensor]):
    """A tensor may be a strided view, and one from `split` may keep an axis for its heads."""

    def __init__(self, choices: OpChoices, handoff: Handoff, linears: Linears, store: Store) -> None:
        self._choices, self._handoff, self._linears = choices, handoff, linears
        self._store, self._step_parts = store, StepParts()

    def load_embedding(self, weight: Weight) -> Callable[[Step[Tensor]], Tensor]:
        if weight.on_host:
            return partial(self._handoff.look_up, self._handoff.cpu.ops.load_embedding(weight))
        table = upload(floats_of(weight, self._choices.dtype))
        return lambda step: table.index_select(0, step.tokens)

    def load_linear(self, weight: Weight) -> Linear:
        if weight.on_host:
            return self._handoff.wrap(self._handoff.cpu.ops.load_linear(weight))
        return self._linears.load([weight])

    def load_projections(self, weights: Sequence[Weight]) -> Callable[[Tensor], list[Tensor]]:
        groups: list[list[Weight]] = []  # neighbours that can be one matmul
        for weight in weights:
            if groups and self._can_join([*groups[-1], weight]):
                groups[-1].append(weight)
            else:
                groups.append([weight])
        matmuls = [self._load_group(group) for group in groups]
        return lambda x: [output for matmul in matmuls for output in matmul(x)]

    def _load_group(self, weights: list[Weight]) -> Callable[[Tensor], list[Tensor]]:
        if len(weights) == 1:
            linear = self.load_linear(weights[0])
            return lambda x: [linear(x)]
        joined, widths = self._linears.load(weights), [weight.main.rows for weight in weights]
        return lambda x: self.split(joined(x), widths)

    def load_swiglu(
        self, gate: Weight, up: Weight, readers: Sequence[Weight] = (), form: Swiglu = SILU_GATED
    ) -> Callable[[Tensor], Tensor]:
        if form != SILU_GATED:
            both = self.load_projections([gate, up])
            return lambda x: activate(form, *both(x))
        activation = self._load_activation(gate.main.rows, self._linears.input_form(readers))
        if self._can_join([gate, up]):
            joined = self._linears.load([gate, up])
            return lambda x: activation(joined(x))
        project = self.load_projections([gate, up])
        return lambda x: activation(self.concat(project(x)))

    def _can_join(self, weights: Sequence[Weight]) -> bool:
        return not any(weight.on_host for weight in weights) and self._linears.can_join(weights)

    def _load_activation(self, width: int, wanted: Form) -> Callable[[Tensor], Tensor]:
        return unfused_swiglu

    def load_sharded_norm(self, weight: Weight, epsilon: float) -> ShardedNorm[Tensor]:
        return UnfusedNorm(weight, epsilon, self._choices.dtype)

    def load_rotary(self, frequencies: Floats, gain: float, positions: int, lag: int = 0) -> Callable[[Tensor], Tensor]:
        """Angles are [2, tokens, rotary dim]: cosines, then sines. They come from a table made on the host, so that
        nothing depends on the card's cosine of a hundred thousand radians."""
        angles = (
            np.arange(-lag, positions - lag, dtype=np.float32)[:, None] * frequencies
        )  # in float32, as models are trained
        halves = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)]) * gain).to(self._choices.dtype)
        table = upload(halves.repeat(1, 1, 2))
        return lambda at: table.index_select(1, at)

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return Router(rule, bias)

    def load_routing_by_token(
        self, rule: Routing, table: NDArray[Any]
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        return TokenRouter(rule, table)

    def load_pooling(
        self, cache: KvCache, group: int, biases: Floats | None
    ) -> Callable[[Tensor, Step[Tensor]], Tensor]:
        self._choices.note_slow_route("unfused torch ops for pooling")
        return Pooling(self._store, cache, group, biases)

    def load_affine(self, factors: Floats, biases: Floats) -> Callable[[Tensor], Tensor]:
        times, plus = upload(factors), upload_bias(biases, torch.float32)
        return lambda x: (x * times if plus is None else x * times + plus).to(x.dtype)

    def load_attention_merge(self, sinks: Floats) -> Callable[[Sequence[Attended[Tensor]]], Tensor]:
        return AttentionMerge(sinks)

    def load_causal_conv(self, cache: StateCache, taps: Floats) -> Callable[[Tensor, Step[Tensor]], Tensor]:
        return CausalConv(self._step_parts, cache, taps)

    def load_delta_rule(
        self, cache: StateCache, heads: DeltaHeads, rates: Floats, biases: Floats
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return DeltaRule(self._step_parts, cache, heads, rates, biases)

    def load_gated_norm(self, weight: Weight, epsilon: float) -> Callable[[Tensor, Tensor], Tensor]:
        norm = self.load_norm(weight, epsilon)
        return lambda x, gate: norm(x) * torch.nn.functional.silu(gate)

    def rotate_end(self, x: Tensor, angles: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        pairs, heads = angles.shape[-1] // 2, x.view(len(x), -1, head_dim)
        cos, sin = angles[0, :, None, :pairs], angles[1, :, None, :pairs]
        sin = -sin if backwards else sin
        a, b = heads[..., -2 * pairs :: 2], heads[..., 1 - 2 * pairs :: 2]
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)
        return torch.cat([heads[..., : -2 * pairs], rotated], -1).flatten(1)

    def mix_streams(self, x: Tensor, weights: Tensor | None, width: int) -> Tensor:
        self._choices.note_slow_route("unfused torch ops for mixing the residual streams")
        return streams.mix_streams(x, weights, width)

    def sinkhorn(self, logits: Tensor, rounds: int, epsilon: float) -> Tensor:
        return streams.sinkhorn(logits, rounds, epsilon)

    def match_streams(self, a: Tensor, b: Tensor, width: int) -> Tensor:
        return streams.match_streams(a, b, width)

    def scaled_sigmoid(self, x: Tensor, gain: float, offset: float = 0) -> Tensor:
        return gain * x.float().sigmoid() + offset

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(-1, width)

    def split(self, x: Tensor, widths: Sequence[int], heads: int = 1) -> list[Tensor]:
        by_head = x if heads == 1 else x.view(len(x), heads, -1)
        return list(torch.split(by_head, list(widths), -1))

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return torch.cat([part.view(len(part), heads, -1) for part in parts], -1).flatten(1)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid().flatten(1)

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def row(self, x: Tensor, index: int) -> Tensor:
        return x[index]

    def width(self, x: Tensor) -> int:
        return x.shape[1]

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
