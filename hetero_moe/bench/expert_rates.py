"""The expert layer alone, at the large models' sizes, on random Q4_K weights. It needs no model."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hetero_moe import _kernels
from hetero_moe.weights.tensor import row_bytes

SHAPES = {"DeepSeek-V3": (7168, 2048), "Qwen3-235B": (4096, 1536)}  # hidden, intermediate
_EXPERTS, _CHOSEN = 64, 8  # several times any L3, and small enough for any machine
_TOKENS = (1, 2, 4, 64 * _EXPERTS // _CHOSEN)


@dataclass(frozen=True)
class LayerRate:
    model: str
    tokens: int
    seconds: float
    bytes_per_s: float
    macs_per_s: float


def _stack(context: _kernels.Context, rows: int, cols: int) -> _kernels.Matrix:
    blocks = np.random.default_rng(0).integers(256, size=(rows, cols // 256, 144), dtype=np.uint8)
    blocks[..., :4] = np.array([2**-14, 2**-11], np.float16).view(np.uint8)  # scales that keep the outputs moderate
    matrix = _kernels.Matrix(context, "Q4_K", _EXPERTS, rows, cols)
    for expert in range(_EXPERTS):
        matrix.load_rows(context, expert * rows, blocks.reshape(rows, -1))
    return matrix


def layer_rates(context: _kernels.Context, rounds: int) -> Iterator[LayerRate]:
    rng = np.random.default_rng(0)
    for model, (hidden, inner) in SHAPES.items():
        gate, up = _stack(context, inner, hidden), _stack(context, inner, hidden)
        layer = _kernels.ExpertLayer(gate, up, _stack(context, hidden, inner))
        for tokens in _TOKENS:
            x, ids = rng.standard_normal((tokens, hidden), np.float32), np.empty((tokens, _CHOSEN), np.int32)
            graph, mailbox, times = _kernels.Graph(context), _kernels.Mailbox(), []
            graph.submit(mailbox, layer, x, ids, np.ones(ids.shape, np.float32), np.empty_like(x))
            graph.wait(mailbox)
            for call in range(rounds * (1 if tokens > _CHOSEN else 20)):
                # In turn, so that none is still in a cache, and few tokens never share one.
                ids[:] = (call * ids.size + np.arange(ids.size).reshape(ids.shape)) % _EXPERTS
                start = time.perf_counter()
                graph.replay()
                times.append(time.perf_counter() - start)
            seconds, read = statistics.median(times), min(ids.size, _EXPERTS) * 3 * inner * row_bytes("Q4_K", hidden)
            yield LayerRate(model, tokens, seconds, read / seconds, ids.size * 3 * inner * hidden / seconds)
