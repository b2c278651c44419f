"""Norms and rotary embeddings, each one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.runtime import empty, upload, upload_bias
from hetero_moe.devices.ops import Norm
from hetero_moe.weights.weight import Weight

_VALUES = 4096  # that one program takes, in whole rows


def by_rows(rows: int, width: int) -> tuple[tuple[int], tuple[int, ...]]:
    """A grid, and a kernel's `rows`, WIDTH, PADDED and ROWS."""
    padded = triton.next_power_of_2(width)
    each = max(1, _VALUES // padded)
    return (triton.cdiv(rows, each),), (rows, width, padded, each)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor, residual: tl.tensor, gamma: tl.tensor, bias: tl.tensor, out: tl.tensor, total: tl.tensor,
    epsilon: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    number, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    at, inside = number.to(tl.int64) * WIDTH + column, (number < rows) & (column < WIDTH)
    row = tl.load(x + at, inside, 0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0).to(tl.float32)
        tl.store(total + at, row, inside)
    row *= tl.rsqrt(tl.sum(row * row, 1)[:, None] / WIDTH + epsilon) * tl.load(gamma + column, column < WIDTH, 0)
    if bias is not None:
        row += tl.load(bias + column, column < WIDTH, 0)
    tl.store(out + at, row, inside)


class RmsNorm(Norm[Tensor]):
    def __init__(self, weight: Weight, epsilon: float) -> None:
        self._gamma, self._bias = upload(weight.main.floats()), upload_bias(weight.bias(), torch.float32)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._launch(x.contiguous(), None, None)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = empty(*x.shape, dtype=x.dtype)
        return self._launch(x.contiguous(), residual.contiguous(), total), total

    def _launch(self, x: Tensor, residual: Tensor | None, total: Tensor | None) -> Tensor:
        out, width = torch.empty_like(x), len(self._gamma)
        operands = x, residual, self._gamma, self._bias, out, total, self._epsilon
        grid, sizes = by_rows(x.numel() // width, width)
        _norm[grid](*operands, *sizes, num_warps=8)
        return out


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x: tl.tensor, cosines: tl.tensor, sines: tl.tensor, out: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    number, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    token, pair, inside = (number // HEADS).to(tl.int64), column % HALF, (number < rows) & (column < WIDTH)
    row = x + token * token_stride + number % HEADS * head_stride
    first = 2 * pair if INTERLEAVED else pair
    a = tl.load(row + tl.where(column < 2 * HALF, first, column), inside, 0).to(tl.float32)
    b = tl.load(row + first + (1 if INTERLEAVED else HALF), inside, 0).to(tl.float32)
    cos = tl.load(cosines + token * 2 * HALF + pair, inside, 0).to(tl.float32)
    sin = tl.load(sines + token * 2 * HALF + pair, inside, 0).to(tl.float32)
    rotated = tl.where(column < HALF, a * cos - b * sin, tl.where(column < 2 * HALF, b * cos + a * sin, a))
    tl.store(out + number.to(tl.int64) * WIDTH + column, rotated, inside)


def rotate(x: Tensor, angles: Tensor, interleaved: bool = False) -> Tensor:
    """x is [tokens, heads, width], and may be a slice. The two values of an interleaved pair come out apart, one in
    each half."""
    tokens, heads, width = x.shape
    out = empty(*x.shape, dtype=x.dtype)
    grid, sizes = by_rows(tokens * heads, width)
    kind = heads, angles.shape[-1] // 2, interleaved
    _rotate[grid](x, angles[0], angles[1], out, x.stride(0), x.stride(1), *sizes, *kind, num_warps=8)
    return out
