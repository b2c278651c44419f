"""W8A8 linears. torch's own int8 matmul takes no fewer than 17 rows, so decode needs a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.companions import token_scales_of
from hetero_moe.devices.card.linear import Linear, Linears
from hetero_moe.devices.card.runtime import empty, upload, upload_bias
from hetero_moe.devices.cuda.rowwise import by_rows, level_size, to_levels
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Int8Scales

_RUN = 4096  # of a row, quantized at once


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor, levels: tl.tensor, scales: tl.tensor, scale: tl.tensor, offset: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """With `scales`, each token finds its own."""
    token, run = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RUN)[None, :]
    at, steps = token.to(tl.int64) * WIDTH + run, tl.full([ROWS, 1], scale, tl.float32)
    if scales is not None:
        largest = tl.zeros([ROWS, RUN], tl.float32)
        for first in range(0, WIDTH, RUN):
            values = tl.load(x + at + first, (token < rows) & (first + run < WIDTH), 0).to(tl.float32)
            largest = tl.maximum(largest, tl.abs(values), tl.PropagateNan.ALL)
        steps = level_size(largest)
        tl.store(scales + token, steps, token < rows)
    for first in range(0, WIDTH, RUN):
        inside = (token < rows) & (first + run < WIDTH)
        values = tl.load(x + at + first, inside, 0).to(tl.float32)
        tl.store(levels + at + first, to_levels(values, steps, offset), inside)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor, matrix: tl.tensor, scales: tl.tensor, token_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """With `token_scales` the bias is a float, added last. Without, it is an integer, added first."""
    token = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    row, run = (tl.program_id(1) * N + tl.arange(0, N)).to(tl.int64)[None, :], tl.arange(0, K)
    sums = tl.zeros([M, N], tl.int32)
    for first in range(0, COLS, K):
        col = first + run
        a = tl.load(x + token * COLS + col[None, :], (token < tokens) & (col[None, :] < COLS), 0)
        b = tl.load(matrix + row * COLS + col[:, None], (row < ROWS) & (col[:, None] < COLS), 0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    if token_scales is None:
        sums += tl.load(bias + row, row < ROWS, 0)
    y = sums.to(tl.float32) * tl.load(scales + row, row < ROWS, 0)
    if token_scales is not None:
        y *= tl.load(token_scales + token, token < tokens, 0)
        if bias is not None:
            y += tl.load(bias + row, row < ROWS, 0)
    tl.store(out + token * ROWS + row, y, (token < tokens) & (row < ROWS))


def _levels(x: Tensor, scales: Tensor | None, scale: float = 1, offset: float = 0) -> Tensor:
    if x.dtype is torch.int8:  # the norm before has rounded it
        return x
    levels = empty(*x.shape, dtype=torch.int8)
    grid, (_, _, run, each) = by_rows(len(x), min(x.shape[1], _RUN))
    _quantize[grid](x.contiguous(), levels, scales, float(scale), float(offset), *x.shape, run, each, num_warps=8)
    return levels


class CudaLinears(Linears):
    def _dynamic(self, levels: Tensor, scales: Tensor, bias: Floats) -> Linear:
        matrix, scales, added = upload(levels), upload(scales), upload_bias(bias, torch.float32)

        def linear(x: Tensor) -> Tensor:
            token_scales = token_scales_of(x) if x.dtype is torch.int8 else empty(len(x), dtype=torch.float32)
            return self._product(matrix, scales, added, _levels(x, token_scales), token_scales)

        return linear

    def _static(self, levels: Tensor, int8: Int8Scales) -> Linear:
        matrix, scales, biases = upload(levels), upload(int8.scales), upload(int8.biases)
        return lambda x: self._product(matrix, scales, biases, _levels(x, None, int8.input_scale, int8.input_offset))

    def _product(
        self, matrix: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor, token_scales: Tensor | None = None
    ) -> Tensor:
        # Decode is bound by reading the matrix, so it takes narrow blocks, which give every multiprocessor some.
        m, n, k = (16, 32, 256) if len(x) <= 64 else (128, 128, 128)
        out = empty(len(x), len(matrix), dtype=self._dtype)
        grid = triton.cdiv(len(x), m), triton.cdiv(len(matrix), n)
        _multiply[grid](
            x, matrix, scales, token_scales, bias, out, len(x), *matrix.shape, m, n, k, num_warps=4 if m == 16 else 8
        )
        return out
