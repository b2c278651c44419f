"""Lazy conversions of float tensors to block types and to W8A8."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import gguf
import numpy as np
from numpy.typing import NDArray

from hetero_moe import _kernels
from hetero_moe.errors import InputError
from hetero_moe.weights.params import Role
from hetero_moe.weights.tensor import Bytes, Floats, Tensor, decode, mapped, row_bytes
from hetero_moe.weights.weight import Weight

# No device multiplies by FP8. Q8_0 is about as small, and rounds several times more finely.
FP8_HELD_AS = "Q8_0"


def _floats(tensor: Tensor, rows: Bytes) -> Floats:
    return decode(tensor.type, rows).astype(np.float32, copy=False)


def to_blocks(context: _kernels.Context, tensor: Tensor, type: str) -> Tensor:
    def convert(rows: Bytes) -> Bytes:
        out = np.empty((len(rows), row_bytes(type, tensor.cols)), np.uint8)
        try:
            context.quantize(type, tensor.type, np.ascontiguousarray(rows), out)
        except ValueError as error:
            raise InputError(f"{tensor.origin}: {error}") from None
        return out

    return mapped(tensor, type, tensor.cols, convert)


def to_q8_0(tensor: Tensor) -> Tensor:
    """For small tensors, where no thread pool is at hand."""
    type = gguf.GGMLQuantizationType.Q8_0
    return mapped(tensor, type.name, tensor.cols, lambda rows: gguf.quantize(_floats(tensor, rows), type))


def narrowed_fp8(
    context: _kernels.Context, weights: Mapping[str, Weight], roles: Collection[Role]
) -> dict[str, Weight]:
    """The FP8 weights of these roles, in the type in which they are held."""
    return {
        name: replace(weight, tensors={**weight.tensors, "weight": to_blocks(context, weight.main, FP8_HELD_AS)})
        for name, weight in weights.items()
        if weight.main.was_fp8 and weight.param.role in roles and weight.main.cols % 32 == 0
    }


def _row_scales(values: Floats, origin: str) -> Floats:
    largest = np.abs(values).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        raise InputError(f"{origin}: a weight is NaN or infinite")
    return np.asarray(np.maximum(largest / 127, np.finfo(np.float32).tiny), np.float32)


def int8_rows(values: Floats, origin: str) -> tuple[NDArray[np.int8], Floats]:
    """Rounds each row to int8. Returns the levels, and a column with each row's scale."""
    scales = _row_scales(values, origin)
    return np.asarray(np.rint(values / scales), np.int8), scales


def to_w8a8(tensor: Tensor) -> dict[str, Tensor]:
    """msModelSlim's W8A8_DYNAMIC: symmetric, one scale a row. Unlike static W8A8 it needs no calibration text."""

    def zeros(start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, 4), np.uint8)

    return {
        "weight": mapped(tensor, "I8", tensor.cols, lambda rows: int8_rows(_floats(tensor, rows), tensor.origin)[0]),
        "weight_scale": mapped(tensor, "F32", 1, lambda rows: _row_scales(_floats(tensor, rows), tensor.origin)),
        "weight_offset": Tensor("F32", (*tensor.shape[:-1], 1), tensor.origin, zeros),
    }
