"""Linears with int8 weights. Activations keep their 16 bits, unless the checkpoint has calibrated a range for them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.linear import Linear, Linears
from hetero_moe.devices.card.runtime import empty, upload, upload_bias
from hetero_moe.devices.card.traits import DENSE_BLOCK
from hetero_moe.devices.cuda.traits import CUDA
from hetero_moe.devices.fused.rowwise import by_blocks, to_int8
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Int8Scales

_BLOCK = tl.constexpr(DENSE_BLOCK)
# The block sizes of a prefill's matmul.
_PREFILL_ROWS = 128  # N: rows of the matrix
_PREFILL_BYTES = 128  # K, in bytes of a token's input


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor, quantized: tl.tensor, stride: tl.tensor, scale: tl.tensor, offset: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * stride + column, inside, 0).to(tl.float32)
    tl.store(quantized + row * WIDTH + column, to_int8(values, scale, offset), inside)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor, matrix: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, stride: tl.tensor,
    tokens: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """If x is int8, the bias is an integer, and is added before the scales. Otherwise it is a float, added last.
    The scales are float32 for whole rows, or float16 for blocks.

    The grid's third axis is over a stack of [ROWS, COLS] matrices, each with its own columns of x and of the output."""
    IN_BLOCKS: tl.constexpr = scales.dtype.element_ty == tl.float16
    IS_INT8: tl.constexpr = x.dtype.element_ty == tl.int8
    token = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    head = tl.program_id(2)
    row_of_head = (tl.program_id(1) * N + tl.arange(0, N)).to(tl.int64)[None, :]
    is_row = row_of_head < ROWS
    row = head * ROWS + row_of_head
    x += head * COLS
    sums = tl.zeros([M, N], tl.int32 if IS_INT8 else tl.float32)
    for first in range(0, COLS, K):
        col = first + tl.arange(0, K)
        a = tl.load(x + token * stride + col[None, :], (token < tokens) & (col[None, :] < COLS), 0)
        b = tl.load(matrix + row * COLS + col[:, None], is_row & (col[:, None] < COLS), 0)
        if IN_BLOCKS:
            block = first // _BLOCK + tl.arange(0, K // _BLOCK)[:, None]
            steps = tl.load(scales + row * (COLS // _BLOCK) + block, is_row & (block < COLS // _BLOCK), 0)
            b = (b.to(tl.float32).reshape(K // _BLOCK, _BLOCK, N) * steps[:, None, :].to(tl.float32)).reshape(K, N)
        sums = tl.dot(a, b.to(a.dtype), sums, out_dtype=sums.dtype)
    if IS_INT8:
        sums += tl.load(bias + row, is_row, 0)
    y = sums.to(tl.float32)
    if not IN_BLOCKS:
        y *= tl.load(scales + row, is_row, 0)
    if bias is not None and not IS_INT8:
        y += tl.load(bias + row, is_row, 0)
    tl.store(out + token * tl.num_programs(2) * ROWS + row, y, (token < tokens) & is_row)


def _as_int8(x: Tensor, int8: Int8Scales) -> Tensor:
    if x.dtype is torch.int8:  # the norm before has rounded it
        return x
    quantized = empty(*x.shape, dtype=torch.int8)
    grid, sizes = by_blocks(*x.shape)
    _quantize[grid](x, quantized, x.stride(0), float(int8.input_scale), float(int8.input_offset), *sizes, num_warps=8)
    return quantized


class CudaLinears(Linears):
    card = CUDA

    def _weight_only(self, quantized: Tensor, scales: Tensor, bias: Floats) -> Linear:
        matrix = upload(quantized)
        scales = upload(scales, torch.float16 if scales.ndim == matrix.ndim else torch.float32)
        added = upload_bias(bias, torch.float32)
        return lambda x: self._product(matrix, scales, added, x)

    def _static(self, quantized: Tensor, int8: Int8Scales) -> Linear:
        matrix = upload(quantized)
        scales = upload(int8.scales)
        biases = upload(int8.biases)
        return lambda x: self._product(matrix, scales, biases, _as_int8(x, int8))

    def _product(self, matrix: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        # Decode is bound by reading the matrix, so it takes narrow blocks, which give every multiprocessor some.
        m, n, k = (16, 32, 256) if len(x) <= 64 else (128, _PREFILL_ROWS, _PREFILL_BYTES // x.itemsize)
        rows, cols = matrix.shape[-2:]
        heads = len(matrix) if matrix.ndim == 3 else 1
        out = empty(len(x), heads * rows, dtype=self._dtype)
        grid = triton.cdiv(len(x), m), triton.cdiv(rows, n), heads
        warps = 4 if m == 16 else 8
        _multiply[grid](x, matrix, scales, bias, out, x.stride(0), len(x), rows, cols, m, n, k, num_warps=warps)
        return out
