"""The CPU device's ops. They compute nothing themselves: each appends to the graph that is being recorded."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe import _kernels
from hetero_moe._kernels import Graph
from hetero_moe.devices.caches import KvCache, StateCache
from hetero_moe.devices.cpu.attention import CpuAttention, CpuIndexer, pool_groups
from hetero_moe.devices.cpu.recorder import Buffer, Recorder
from hetero_moe.devices.cpu.tiles import Matrices
from hetero_moe.devices.ops import (
    SILU_GATED,
    Attended,
    Attention,
    DeltaHeads,
    Experts,
    Indexer,
    Norm,
    Ops,
    Routing,
    ShardedNorm,
    Swiglu,
)
from hetero_moe.devices.step import Step
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight


class CpuOps(Ops[Buffer]):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._add_op = recorder.add_op
        self._matrix = Matrices(recorder.context).load

    def load_embedding(self, weight: Weight) -> Callable[[Step[Buffer]], Buffer]:
        table = self._matrix(weight)
        return lambda step: self._add_op(Graph.embed, (step.tokens.rows, table.cols), table, step.tokens)

    def load_projections(self, weights: Sequence[Weight]) -> Callable[[Buffer], list[Buffer]]:
        matrices = [self._matrix(weight) for weight in weights]
        biases = [weight.bias() for weight in weights]

        def project(x: Buffer) -> list[Buffer]:
            outputs = [self._recorder.empty(x.rows, matrix.count * matrix.rows) for matrix in matrices]
            self._recorder.graph.linear(matrices, biases, x.array, [each.array for each in outputs])
            return outputs

        return project

    def load_swiglu(
        self, gate: Weight, up: Weight, readers: Sequence[Weight] = (), form: Swiglu = SILU_GATED
    ) -> Callable[[Buffer], Buffer]:
        project = self.load_projections([gate, up])
        native = _kernels.Swiglu(*astuple(form))
        return lambda x: self._add_op(Graph.swiglu, (x.rows, gate.main.rows), native, *project(x))

    def load_norm(self, weight: Weight, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[Buffer]:
        return _Norm(self._recorder, weight, epsilon)

    def load_sharded_norm(self, weight: Weight, epsilon: float) -> ShardedNorm[Buffer]:
        return _ShardedNorm(self._recorder, weight, epsilon)

    def load_rotary(self, frequencies: Floats, gain: float, positions: int, lag: int = 0) -> Callable[[Buffer], Buffer]:
        width = 2 * len(frequencies)
        return lambda at: self._add_op(Graph.rotary_angles, (at.rows, width), at, lag, frequencies, gain)

    def load_routing(
        self, rule: Routing, experts: int, bias: Weight | None
    ) -> Callable[[Buffer], tuple[Buffer, Buffer]]:
        native = _native_rule(rule)
        biases = bias.main.floats() if bias else None

        def route(logits: Buffer) -> tuple[Buffer, Buffer]:
            ids = self._recorder.empty(logits.rows, rule.k, np.int32)
            return ids, self._add_op(Graph.route, ids.array.shape, native, biases, logits, ids)

        return route

    def load_routing_by_token(
        self, rule: Routing, table: NDArray[Any]
    ) -> Callable[[Buffer, Buffer], tuple[Buffer, Buffer]]:
        constants = _native_rule(rule), table.astype(np.int32)

        def route(logits: Buffer, tokens: Buffer) -> tuple[Buffer, Buffer]:
            ids = self._recorder.empty(logits.rows, rule.k, np.int32)
            return ids, self._add_op(Graph.route_by_token, ids.array.shape, *constants, tokens, logits, ids)

        return route

    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attention[Buffer]:
        return CpuAttention(self._recorder, cache, heads, scale)

    def load_attention_merge(self, sinks: Floats) -> Callable[[Sequence[Attended[Buffer]]], Buffer]:
        def merge(parts: Sequence[Attended[Buffer]]) -> Buffer:
            results = [part.values.array for part in parts]
            logs = [part.logs.array for part in parts]
            return self._add_op(Graph.merge_attention, results[0].shape, results, logs, sinks)

        return merge

    def load_indexer(self, cache: KvCache, heads: int, budget: int, expands: bool = False) -> Indexer[Buffer]:
        return CpuIndexer(self._recorder, cache, budget, expands)

    def load_pooling(
        self, cache: KvCache, group: int, biases: Floats | None
    ) -> Callable[[Buffer, Step[Buffer]], Buffer]:
        return partial(pool_groups, self._recorder, cache, group, biases)

    def load_affine(self, factors: Floats, biases: Floats) -> Callable[[Buffer], Buffer]:
        return lambda x: self._add_op(Graph.affine, x.array.shape, x, factors, biases)

    def load_causal_conv(self, cache: StateCache, taps: Floats) -> Callable[[Buffer, Step[Buffer]], Buffer]:
        def convolve(x: Buffer, step: Step[Buffer]) -> Buffer:
            return self._add_op(Graph.causal_conv, x.array.shape, cache.slots, cache.logs, step.segments, taps, x)

        return convolve

    def load_delta_rule(
        self, cache: StateCache, heads: DeltaHeads, rates: Floats, biases: Floats
    ) -> Callable[[Buffer, Buffer, Buffer, Step[Buffer]], Buffer]:
        constants = _kernels.DeltaHeads(*astuple(heads)), rates, biases

        def delta_rule(qkv: Buffer, b: Buffer, a: Buffer, step: Step[Buffer]) -> Buffer:
            shape = (qkv.rows, heads.value_heads * heads.value_dim)
            return self._add_op(Graph.delta_rule, shape, cache.slots, cache.logs, step.segments, *constants, qkv, b, a)

        return delta_rule

    def load_gated_norm(self, weight: Weight, epsilon: float) -> Callable[[Buffer, Buffer], Buffer]:
        gamma = weight.main.floats()
        return lambda x, gate: self._add_op(Graph.gated_norm, x.array.shape, x, gate, gamma, epsilon)

    def rotate(self, x: Buffer, angles: Buffer, head_dim: int, interleaved: bool = False) -> Buffer:
        return self._add_op(Graph.rotate, x.array.shape, x, angles, head_dim, interleaved)

    def rotate_end(self, x: Buffer, angles: Buffer, head_dim: int, backwards: bool = False) -> Buffer:
        return self._add_op(Graph.rotate_end, x.array.shape, x, angles, head_dim, backwards)

    def mix_streams(self, x: Buffer, weights: Buffer | None, width: int) -> Buffer:
        streams = weights.cols // (x.cols // width) if weights else 1
        return self._add_op(Graph.mix_streams, (x.rows, streams * width), x, weights, width)

    def sinkhorn(self, logits: Buffer, rounds: int, epsilon: float) -> Buffer:
        return self._add_op(Graph.sinkhorn, logits.array.shape, logits, rounds, epsilon)

    def match_streams(self, a: Buffer, b: Buffer, width: int) -> Buffer:
        return self._add_op(Graph.match_streams, (a.rows, a.cols // width), a, b)

    def scaled_sigmoid(self, x: Buffer, gain: float, offset: float = 0, factor: float = 1) -> Buffer:
        return self._add_op(Graph.scaled_sigmoid, x.array.shape, self.scaled(x, factor), gain, offset)

    def reshape(self, x: Buffer, width: int) -> Buffer:
        """A copy, since x's memory is reused once the model lets go of x."""
        return x if x.cols == width else self.scale(Buffer(x.array.reshape(-1, width)), 1)

    def split(self, x: Buffer, widths: Sequence[int], heads: int = 1) -> list[Buffer]:
        parts = [self._recorder.empty(x.rows, heads * width) for width in widths]
        start = 0
        for part, width in zip(parts, widths, strict=True):
            self._recorder.graph.copy_columns(_by_head(x, heads), start, 0, width, _by_head(part, heads))
            start += width
        return parts

    def concat(self, parts: Sequence[Buffer], heads: int = 1) -> Buffer:
        out = self._recorder.empty(parts[0].rows, sum(part.cols for part in parts))
        start = 0
        for part in parts:
            width = part.cols // heads
            self._recorder.graph.copy_columns(_by_head(part, heads), 0, start, width, _by_head(out, heads))
            start += width
        return out

    def sigmoid_gate(self, x: Buffer, gate: Buffer) -> Buffer:
        return self._add_op(Graph.sigmoid_gate, x.array.shape, x, gate)

    def center(self, x: Buffer) -> Buffer:
        return self._add_op(Graph.center, x.array.shape, x)

    def add(self, a: Buffer, b: Buffer) -> Buffer:
        return self._add_op(Graph.add, a.array.shape, a, b)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self._add_op(Graph.scale, x.array.shape, x, factor)

    def take_rows(self, x: Buffer, rows: Buffer) -> Buffer:
        return self._add_op(Graph.take_rows, (rows.rows, x.cols), x, rows)

    def row(self, x: Buffer, index: int) -> Buffer:
        return Buffer(x.array[index])

    def width(self, x: Buffer) -> int:
        return x.cols

    def zeros(self, rows_of: Buffer, width: int) -> Buffer:
        return Buffer(np.zeros((rows_of.rows, width), np.float32))


def _native_rule(rule: Routing) -> _kernels.RouteRule:
    groups = rule.groups, rule.kept_groups, rule.group_votes
    return _kernels.RouteRule(_kernels.Scoring[rule.scoring], *groups, rule.normalize, rule.factor)


def _by_head(x: Buffer, heads: int) -> Floats:
    """A view with one row for each head of each token."""
    return x.array.reshape(x.rows * heads, -1)


class _Norm(Norm[Buffer]):
    def __init__(self, recorder: Recorder, weight: Weight, epsilon: float) -> None:
        self._add_op = recorder.add_op
        self._constants = weight.main.floats(), weight.bias(), epsilon

    def __call__(self, x: Buffer) -> Buffer:
        return self._add_op(Graph.rms_norm, x.array.shape, x, *self._constants)

    def after_adding(self, x: Buffer, residual: Buffer) -> tuple[Buffer, Buffer]:
        total = self._add_op(Graph.add, x.array.shape, x, residual)
        return self(total), total


class _ShardedNorm(ShardedNorm[Buffer]):
    def __init__(self, recorder: Recorder, weight: Weight, epsilon: float) -> None:
        self._add_op = recorder.add_op
        self._constants = weight.main.floats(), weight.bias(), epsilon

    def mean_square(self, x: Buffer) -> Buffer:
        return self._add_op(Graph.mean_square, (x.rows, 1), x)

    def __call__(self, x: Buffer, mean_square: Buffer) -> Buffer:
        return self._add_op(Graph.normalize, x.array.shape, x, mean_square, *self._constants)


class CpuExperts(Experts[Buffer]):
    """One thread pool is both sides of the mailbox here, and the work happens inside the wait."""

    def __init__(self, recorder: Recorder, mailbox: _kernels.Mailbox, layer: _kernels.ExpertLayer) -> None:
        self._recorder, self._mailbox, self._layer = recorder, mailbox, layer

    def submit(self, x: Buffer, ids: Buffer, weights: Buffer) -> Callable[[], Buffer]:
        in_use = [x, ids, weights]
        out = self._recorder.add_op(Graph.submit, x.array.shape, self._mailbox, self._layer, *in_use)

        def wait() -> Buffer:
            self._recorder.graph.wait(self._mailbox)
            in_use.clear()  # only now may other ops reuse their memory
            return out

        return wait
