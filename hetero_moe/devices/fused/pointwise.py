"""Gates and activations, each one kernel where torch would take two to eight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.runtime import empty
from hetero_moe.devices.fused.rowwise import by_blocks
from hetero_moe.devices.ops import Swiglu


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, sharpness: tl.tensor, up_offset: tl.tensor) -> tl.tensor:
    """As `Swiglu` has it. A comparison with NaN is false, so a NaN passes through."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(sharpness * gate) * (up + up_offset)


def swiglu_numbers(form: Swiglu) -> tuple[float, float, float]:
    return min(float(form.limit), 1e38), float(form.sharpness), float(form.up_offset)


@triton.jit(do_not_specialize=["rows"])
def _gated(
    x: tl.tensor, gate: tl.tensor, out: tl.tensor, x_stride: tl.tensor, x_head_stride: tl.tensor,
    gate_stride: tl.tensor, gate_head_stride: tl.tensor, limit: tl.tensor, sharpness: tl.tensor, up_offset: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row // HEADS * x_stride + row % HEADS * x_head_stride + column, inside, 0).to(tl.float32)
    gate_row = gate + row // HEADS * gate_stride + row % HEADS * gate_head_stride
    if KIND == "sigmoid by row":
        values *= tl.sigmoid(tl.load(gate_row, row < rows, 0).to(tl.float32))
    elif KIND == "sigmoid":
        values *= tl.sigmoid(tl.load(gate_row + column, inside, 0).to(tl.float32))
    else:
        values = swiglu(tl.load(gate_row + column, inside, 0).to(tl.float32), values, limit, sharpness, up_offset)
    tl.store(out + row * WIDTH + column, values, inside)


def _launch_gated(kind: str, x: Tensor, gate: Tensor, form: Swiglu) -> Tensor:
    """Either may be a slice, with or without an axis for its heads."""
    heads = max(each.shape[1] if each.dim() == 3 else 1 for each in (x, gate))
    x = x.view(len(x), heads, -1)
    gate = gate.view(len(gate), heads, -1)
    out = empty(len(x), heads * x.shape[2], dtype=x.dtype)
    grid, sizes = by_blocks(len(x) * heads, x.shape[2])
    _gated[grid](x, gate, out, *x.stride()[:2], *gate.stride()[:2], *swiglu_numbers(form), *sizes, heads, kind)
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _launch_gated("sigmoid by row" if gate.numel() == len(gate) else "sigmoid", x, gate, Swiglu())


def activate(form: Swiglu, gate: Tensor, up: Tensor) -> Tensor:
    return _launch_gated("swiglu", up, gate, form)


@triton.jit(do_not_specialize=["rows"])
def _scaled(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor, factor: tl.tensor, gain: tl.tensor, offset: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, IS_SILU: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * stride + column, inside, 0).to(tl.float32) * factor
    if IS_SILU:
        tl.store(out + row * WIDTH + column, values * tl.sigmoid(values), inside)
    else:
        tl.store(out + row * WIDTH + column, gain * tl.sigmoid(values) + offset, inside)


def scaled_sigmoid(x: Tensor, gain: float, offset: float, factor: float) -> Tensor:
    out = empty(*x.shape, dtype=torch.float32)
    grid, sizes = by_blocks(*x.shape)
    _scaled[grid](x, out, x.stride(0), float(factor), float(gain), float(offset), *sizes, False)
    return out


def scaled_silu(x: Tensor, factor: float) -> Tensor:
    out = empty(*x.shape, dtype=x.dtype)
    grid, sizes = by_blocks(*x.shape)
    _scaled[grid](x, out, x.stride(0), float(factor), 1.0, 0.0, *sizes, True)
    return out
