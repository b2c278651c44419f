"""Lazy conversions of float tensors to block types and to W8A8."""

import numpy as np

from hetero_moe import _kernels
from hetero_moe.errors import InputError
from hetero_moe.weights.tensor import Bytes, Floats, Tensor, decode, mapped, row_bytes


def _floats(tensor: Tensor, rows: Bytes) -> Floats:
    return decode(tensor.type, rows).astype(np.float32, copy=False)


def to_blocks(context: _kernels.Context, tensor: Tensor, type: str) -> Tensor:
    def convert(rows: Bytes) -> Bytes:
        out = np.empty((len(rows), row_bytes(type, tensor.cols)), np.uint8)
        try:
            context.quantize(type, _floats(tensor, rows), out)
        except ValueError as error:
            raise InputError(f"{tensor.origin}: {error}") from None
        return out

    return mapped(tensor, type, tensor.cols, convert)


def to_w8a8(tensor: Tensor) -> dict[str, Tensor]:
    """msModelSlim's W8A8_DYNAMIC: symmetric, one scale a row. Unlike static W8A8 it needs no calibration text."""

    def scales(values: Floats) -> Floats:
        largest = np.abs(values).max(axis=1, keepdims=True)
        if not np.isfinite(largest).all():
            raise InputError(f"{tensor.origin}: a weight is NaN or infinite")
        return np.asarray(np.maximum(largest / 127, np.finfo(np.float32).tiny), np.float32)

    def levels(rows: Bytes) -> np.typing.NDArray[np.int8]:
        values = _floats(tensor, rows)
        return np.asarray(np.rint(values / scales(values)), np.int8)

    def zeros(start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, 4), np.uint8)

    return {
        "weight": mapped(tensor, "I8", tensor.cols, levels),
        "weight_scale": mapped(tensor, "F32", 1, lambda rows: scales(_floats(tensor, rows))),
        "weight_offset": Tensor("F32", (*tensor.shape[:-1], 1), tensor.origin, zeros),
    }
