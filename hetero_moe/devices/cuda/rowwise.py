"""Norms and rotary embeddings, each one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.companions import with_companion
from hetero_moe.devices.card.linear import Form
from hetero_moe.devices.card.runtime import empty, upload, upload_bias
from hetero_moe.devices.ops import Norm
from hetero_moe.weights.weight import Weight

_VALUES = 4096  # that one program takes, in whole rows


def by_rows(rows: int, width: int) -> tuple[tuple[int], tuple[int, ...]]:
    """A grid, and a kernel's `rows`, WIDTH, PADDED and ROWS."""
    padded = triton.next_power_of_2(width)
    each = max(1, _VALUES // padded)
    return (triton.cdiv(rows, each),), (rows, width, padded, each)


@triton.jit
def level_size(largest: tl.tensor) -> tl.tensor:
    """[rows, 1], from magnitudes among which is each row's largest. A NaN must reach the logits, where it is noticed:
    a maximum would drop it, and a sum does not."""
    return (tl.maximum(tl.max(largest, 1), 1e-30) / 127 + tl.sum(largest * 0, 1))[:, None]


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Slow decays come from a small exponential, which adding 1 would round away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def to_levels(x: tl.tensor, size: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(x / size + offset + 0.5), -128.0), 127.0).to(tl.int8)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor, residual: tl.tensor, gamma: tl.tensor, bias: tl.tensor, total: tl.tensor, out: tl.tensor,
    wide: tl.tensor, scales: tl.tensor, epsilon: tl.tensor, scale: tl.tensor, offset: tl.tensor, stride: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` may be int8: with `scales`, each token finds its own. `wide` gets a float32 copy."""
    number, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    at, inside = number.to(tl.int64) * WIDTH + column, (number < rows) & (column < WIDTH)
    row = tl.load(x + number.to(tl.int64) * stride + column, inside, 0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0).to(tl.float32)
        tl.store(total + at, row, inside)
    row *= tl.rsqrt(tl.sum(row * row, 1)[:, None] / WIDTH + epsilon) * tl.load(gamma + column, column < WIDTH, 0)
    if bias is not None:
        row += tl.load(bias + column, column < WIDTH, 0)
    if wide is not None:
        tl.store(wide + at, row, inside)
    if out.dtype.element_ty == tl.int8:
        size = tl.full([ROWS, 1], scale, tl.float32)
        if scales is not None:
            size = level_size(tl.abs(row))
            tl.store(scales + number, size, number < rows)
        tl.store(out + at, to_levels(row, size, offset), inside)
    else:
        tl.store(out + at, row, inside)


class RmsNorm(Norm[Tensor]):
    """Its results are in the form that the next matmul takes."""

    def __init__(self, weight: Weight, epsilon: float, wanted: Form) -> None:
        self._gamma, self._bias = upload(weight.main.floats()), upload_bias(weight.bias(), torch.float32)
        self._epsilon, self._wanted = epsilon, wanted

    def __call__(self, x: Tensor) -> Tensor:
        return self._launch(x, None, None)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = empty(*x.shape, dtype=x.dtype)
        return self._launch(x, residual.contiguous(), total), total

    def _launch(self, x: Tensor, residual: Tensor | None, total: Tensor | None) -> Tensor:
        wanted, rows = self._wanted, x.reshape(-1, len(self._gamma))
        out = empty(*x.shape, dtype=torch.int8 if wanted.dtype is torch.int8 else x.dtype)
        wide = empty(*x.shape, dtype=torch.float32) if wanted.dtype is torch.float32 else None
        scales = empty(len(rows), dtype=torch.float32) if wanted.is_dynamic else None
        numbers = self._epsilon, float(wanted.input_scale), float(wanted.input_offset), rows.stride(0)
        grid, sizes = by_rows(*rows.shape)
        _norm[grid](rows, residual, self._gamma, self._bias, total, out, wide, scales, *numbers, *sizes, num_warps=8)
        companion = wide if scales is None else scales
        return out if companion is None else with_companion(out, companion)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x: tl.tensor, cosines: tl.tensor, sines: tl.tensor, out: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    out_stride: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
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
    tl.store(out + number.to(tl.int64) * out_stride + column, rotated, inside)


def rotate(x: Tensor, angles: Tensor, interleaved: bool = False, out: Tensor | None = None) -> Tensor:
    """x is [tokens, heads, width], and may be a slice; `out` may be a slice of each head. The two values of an
    interleaved pair come out apart, one in each half."""
    tokens, heads, width = x.shape
    out = empty(*x.shape, dtype=x.dtype) if out is None else out
    grid, sizes = by_rows(tokens * heads, width)
    kind = heads, angles.shape[-1] // 2, interleaved
    _rotate[grid](x, angles[0], angles[1], out, x.stride(0), x.stride(1), out.stride(1), *sizes, *kind, num_warps=8)
    return out
