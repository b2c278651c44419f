"""The CPU device. Its ops compute nothing themselves: each appends to a native graph, which the thread pool replays."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.footprint import Footprint, cpu_footprint
from hetero_moe.devices.interface import Device, Experts, Forward, HostStep, Latent, Norm, Replay, Routing, Step
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.devices.split import on_host
from hetero_moe.experts.host import ExpertEngine
from hetero_moe.experts.tiles import load_matrix
from hetero_moe.host.topology import Host
from hetero_moe.weights.quantizers import to_blocks
from hetero_moe.weights.tensor import FLOAT_TYPES, Bytes, Floats, Tensor
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)


class Buffer:
    """A tensor of the CPU device. When the model lets go of one, its memory goes back to `shelf` for later ops.

    Ops run in the order they were recorded and nothing outlives a step, so all graphs share the same few buffers.
    """

    __slots__ = ("array", "shelf")

    def __init__(self, array: NDArray[Any], shelf: list[Any] | None = None) -> None:
        self.array, self.shelf = array, shelf

    def __del__(self) -> None:
        if self.shelf is not None:
            self.shelf.append(self.array.base)

    @property
    def rows(self) -> int:
        return len(self.array)

    @property
    def cols(self) -> int:
        return int(self.array.shape[1])


class CpuDevice(Device[Buffer]):
    backend = "gloo"

    def __init__(
        self,
        context: _kernels.Context,
        options: DeviceOptions | None = None,
        allocate: Callable[[int], Bytes] | None = None,
    ) -> None:
        """`allocate` gives activations their memory."""
        self._options = options or DeviceOptions()
        self.context, self._allocate = context, allocate or partial(np.empty, dtype=np.uint8)
        self.experts = ExpertEngine(context)
        self.graph = _kernels.Graph(context)  # the one being recorded
        self._segments: list[Callable[[], None]] = []  # what comes before it: graphs, and the collectives between
        self._shelves: dict[int, list[Bytes]] = defaultdict(list)  # free memory, by power of two
        self._matrices: dict[Tensor, _kernels.Matrix] = {}  # so that a tied embedding and head are held once
        self._caches: list[_kernels.KvCache] = []

    def describe(self) -> str:
        host = Host.current()
        huge_pages = "on" if host.has_huge_pages() else "off (slower: see transparent_hugepage in sysfs)"
        return (
            f"cpu, ISA {self.context.isa}, {self.context.threads} pinned threads, "
            f"{self.context.nodes} NUMA node(s), huge pages {huge_pages}"
        )

    def arithmetic(self) -> list[object]:
        return ["cpu", self.context.isa, sorted(self.hosted)]

    def expert_seconds(self) -> tuple[float, float]:
        return self.experts.mailbox.seconds, self.experts.mailbox.seconds

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        if self._options.parallel.tensor > 1:  # what would be on the cards is spread over the ranks
            self.hosted = on_host(self._options, checkpoint)
        head = checkpoint.head
        if not checkpoint.is_quantized or head.main.type not in FLOAT_TYPES or head.main.cols % 32:
            return checkpoint
        # W8A8 checkpoints keep the head in 16 bits, which on a small model is over a quarter of what a token reads.
        log.info("holding the %s output head as Q8_0", head.main.type)
        return checkpoint.with_own_head(to_blocks(self.context, head.main, "Q8_0"))

    def footprint(self, checkpoint: Checkpoint, step_tokens: int) -> Footprint:
        return cpu_footprint(checkpoint, step_tokens)

    def empty(self, rows: int, cols: int, dtype: type[np.float32 | np.int32] = np.float32) -> Buffer:
        size = 1 << (4 * rows * cols - 1).bit_length()
        shelf = self._shelves[size]
        memory = shelf.pop() if shelf else self._allocate(size + 63)
        return Buffer(np.ndarray((rows, cols), dtype, memory, -memory.ctypes.data % 64), shelf)

    def record(self, op: Callable[..., None], shape: tuple[int, ...], *operands: Any) -> Buffer:
        """Appends op(*operands, out) to the graph, and returns `out`."""
        out = self.empty(shape[0], shape[1])
        op(self.graph, *(each.array if isinstance(each, Buffer) else each for each in operands), out.array)
        return out

    def _matrix(self, weight: Weight) -> _kernels.Matrix:
        if weight.main not in self._matrices:
            self._matrices[weight.main] = load_matrix(self.context, weight)
        return self._matrices[weight.main]

    def load_embedding(self, weight: Weight) -> Callable[[Buffer], Buffer]:
        table = self._matrix(weight)
        return lambda ids: self.record(_kernels.Graph.embed, (ids.rows, table.cols), table, ids)

    def load_linear(self, weight: Weight) -> Callable[[Buffer], Buffer]:
        matrix, bias = self._matrix(weight), weight.bias()
        return lambda x: self.record(_kernels.Graph.linear, (x.rows, matrix.count * matrix.rows), matrix, bias, x)

    def load_norm(self, weight: Weight, epsilon: float) -> Norm[Buffer]:
        return _Norm(self, weight, epsilon)

    def load_rotary(self, frequencies: Floats, gain: float) -> Callable[[Buffer], Buffer]:
        width = 2 * len(frequencies)
        return lambda at: self.record(_kernels.Graph.rotary_angles, (at.rows, width), at, frequencies, gain)

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Buffer], tuple[Buffer, Buffer]]:
        native = _kernels.RouteRule(
            rule.sigmoid, rule.groups, rule.kept_groups, rule.group_votes, rule.normalize, rule.factor
        )
        biases = bias.main.floats() if bias else None

        def route(logits: Buffer) -> tuple[Buffer, Buffer]:
            ids = self.empty(logits.rows, rule.k, np.int32)
            return ids, self.record(_kernels.Graph.route, ids.array.shape, native, biases, logits, ids)

        return route

    def load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[Buffer]:
        return _Experts(self, self.experts.load(gate, up, down))

    def new_attention(
        self, pages: int, heads: int, kv_heads: int, head_dim: int, scale: float
    ) -> Callable[[Buffer, Buffer, Buffer, Step[Buffer]], Buffer]:
        return partial(self.attend, self.new_cache(pages, kv_heads, head_dim, head_dim, False), scale, None)

    def new_latent_attention(
        self, pages: int, layer: Latent, scale: float
    ) -> Callable[[Buffer, Buffer, Buffer, Step[Buffer]], Buffer]:
        return _LatentAttention(self, pages, layer, scale)

    def new_cache(self, pages: int, heads: int, key_dim: int, value_dim: int, is_latent: bool) -> _kernels.KvCache:
        self._caches.append(_kernels.KvCache(pages, heads, key_dim, value_dim, is_latent))
        return self._caches[-1]

    def read_page(self, page: int) -> Bytes:
        return np.concatenate([cache.page(page) for cache in self._caches])

    def write_page(self, page: int, data: Bytes) -> None:
        for cache, part in zip(self._caches, np.split(data, len(self._caches)), strict=True):
            cache.page(page)[:] = part

    def attend(
        self,
        cache: _kernels.KvCache,
        scale: float,
        width: int | None,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        step: Step[Buffer],
    ) -> Buffer:
        """`width` is that of the result, if not the queries' own."""
        self.graph.write_kv(cache, keys.array, values.array, step.slots.array)
        shape, sequences = (queries.rows, width or queries.cols), (step.query_starts, step.lengths, step.pages)
        return self.record(_kernels.Graph.attention, shape, cache, *sequences, queries, scale)

    def rotary(self, x: Buffer, angles: Buffer, head_dim: int) -> Buffer:
        return self.record(_kernels.Graph.rotary, x.array.shape, x, angles, head_dim, 0, False)

    def swiglu(self, gate: Buffer, up: Buffer) -> Buffer:
        return self.record(_kernels.Graph.swiglu, gate.array.shape, gate, up)

    def sigmoid_gate(self, x: Buffer, gate: Buffer) -> Buffer:
        return self.record(_kernels.Graph.sigmoid_gate, x.array.shape, x, gate)

    def add(self, a: Buffer, b: Buffer) -> Buffer:
        return self.record(_kernels.Graph.add, a.array.shape, a, b)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self.record(_kernels.Graph.scale, x.array.shape, x, factor)

    def take_rows(self, x: Buffer, rows: Buffer) -> Buffer:
        return self.record(_kernels.Graph.take_rows, (rows.rows, x.cols), x, rows)

    def join(self, left: Buffer, right: Buffer) -> Buffer:
        return self._side_by_side([left.array, right.array])

    def _side_by_side(self, parts: list[Floats]) -> Buffer:
        out, at = self.empty(len(parts[0]), sum(part.shape[1] for part in parts)), 0
        for part in parts:
            self.graph.copy_columns(part, 0, at, part.shape[1], out.array)
            at += part.shape[1]
        return out

    def zeros(self, rows_of: Buffer, width: int) -> Buffer:
        return Buffer(np.zeros((rows_of.rows, width), np.float32))

    def all_reduce(self, x: Buffer) -> Buffer:
        total = self.scale(x, 1)  # a copy, since x may be constant
        self._break_for(partial(self.group.add_up, total.array))
        return total

    def all_gather(self, x: Buffer) -> Buffer:
        ranks = self.group.parallel.tensor
        parts = self.empty(ranks * x.rows, x.cols)
        self._break_for(partial(self.group.gather, x.array, parts.array))
        return self._side_by_side(np.split(parts.array, ranks))

    def _break_for(self, collective: Callable[[], None]) -> None:
        self._segments += [self.graph.replay, collective]
        self.graph = _kernels.Graph(self.context)

    def run(self, forward: Forward[Buffer], step: HostStep) -> list[Floats]:
        return self.capture(forward, step)(step)

    def capture(self, forward: Forward[Buffer], example: HostStep) -> Replay:
        inputs = {name: array.copy() for name, array in example.arrays().items()}
        self.graph, self._segments = _kernels.Graph(self.context), []
        results = [each.array for each in forward(Step(**{name: Buffer(array) for name, array in inputs.items()}))]
        segments = [*self._segments, self.graph.replay]

        def replay(step: HostStep) -> list[Floats]:
            for name, buffer in inputs.items():
                array = getattr(step, name)
                buffer[..., : array.shape[-1]] = array
            for segment in segments:
                segment()
            return results

        return replay


class _Norm(Norm[Buffer]):
    def __init__(self, device: CpuDevice, weight: Weight, epsilon: float) -> None:
        self._device, self._constants = device, (weight.main.floats(), weight.bias(), epsilon)

    def __call__(self, x: Buffer) -> Buffer:
        return self._device.record(_kernels.Graph.rms_norm, x.array.shape, x, *self._constants)

    def after_adding(self, x: Buffer, residual: Buffer) -> tuple[Buffer, Buffer]:
        total = self._device.add(x, residual)
        return self(total), total


class _LatentAttention:
    """Always the absorbed form, in prefill too: the expanded one would round differently from decode."""

    def __init__(self, device: CpuDevice, pages: int, layer: Latent, scale: float) -> None:
        self._device, self._layer, self._scale = device, layer, scale
        self._norm = device.load_norm(layer.norm, layer.epsilon)
        self._key_up, self._value_up = device.load_linear(layer.key_up), device.load_linear(layer.value_up)
        self._heads, self._latent, self._plain = layer.key_up.main.shape
        self._cache = device.new_cache(pages, 1, self._latent + layer.rotary_dim, self._latent, True)

    def __call__(self, queries: Buffer, kv: Buffer, angles: Buffer, step: Step[Buffer]) -> Buffer:
        queries = self._rebuilt(queries, self._heads, self._plain, self._key_up, angles)
        keys = self._rebuilt(kv, 1, self._latent, self._norm, angles)
        width = self._heads * self._latent
        return self._value_up(self._device.attend(self._cache, self._scale, width, queries, keys, keys, step))

    def _rebuilt(self, x: Buffer, heads: int, plain: int, change: Callable[[Buffer], Buffer], angles: Buffer) -> Buffer:
        """Each head's plain part goes through `change` and comes out as wide as the latent; its rotary part turns."""
        device, turning, latent = self._device, self._layer.rotary_dim, self._latent

        def copy(source: Buffer, start: int, target: Buffer, at: int, width: int) -> None:
            by_head = (each.array.reshape(x.rows * heads, -1) for each in (source, target))
            device.graph.copy_columns(next(by_head), start, at, width, next(by_head))

        x = device.record(
            _kernels.Graph.rotary, x.array.shape, x, angles, plain + turning, plain, self._layer.interleaved
        )
        part, out = device.empty(x.rows, heads * plain), device.empty(x.rows, heads * (latent + turning))
        copy(x, 0, part, 0, plain)
        copy(change(part), 0, out, 0, latent)
        copy(x, plain, out, latent, turning)
        return out


class _Experts(Experts[Buffer]):
    def __init__(self, device: CpuDevice, layer: _kernels.ExpertLayer) -> None:
        self._device, self._layer = device, layer

    def submit(self, x: Buffer, ids: Buffer, weights: Buffer) -> Callable[[], Buffer]:
        device, lent = self._device, [x, ids, weights]
        out = device.record(_kernels.Graph.submit, x.array.shape, device.experts.mailbox, self._layer, *lent)

        def wait() -> Buffer:
            device.graph.wait(device.experts.mailbox)
            lent.clear()  # only now may other ops reuse them
            return out

        return wait
