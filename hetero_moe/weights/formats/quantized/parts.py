"""Taking and checking the tensors of one quantized layer."""

import math
from dataclasses import replace

import numpy as np

from hetero_moe.errors import InputError
from hetero_moe.weights.tensor import FLOAT_TYPES, Bytes, Floats, Parts, Tensor, decode


def take(parts: Parts, suffix: str, types: tuple[str, ...], beside: Tensor, axes: int | None = 2) -> Tensor:
    """With None for `axes`, it may have any number."""
    if suffix not in parts:
        raise InputError(f"{beside.origin} comes without its {suffix}")
    tensor = parts.pop(suffix)
    if tensor.type not in types or axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
        raise InputError(f"{tensor.origin} is {tensor.type} {tensor.shape}; expected a matrix of {' or '.join(types)}")
    return tensor


def misfit(scale: Tensor, weight: Tensor) -> InputError:
    return InputError(f"{scale.origin} has the shape {scale.shape}, which does not fit a weight of {weight.shape}")


def float_rows(tensor: Tensor, start: int, stop: int) -> Floats:
    return decode(tensor.type, tensor.read(start, stop)).astype(np.float32)


def for_each_row(scale: Tensor, weight: Tensor, is_divisor: bool = False) -> Tensor:
    """From a scale for each matrix of the weight, a float32 factor for each of its rows."""
    if scale.type not in FLOAT_TYPES or math.prod(scale.shape) != math.prod(weight.shape[:-2]):
        raise misfit(scale, weight)

    def read(start: int, stop: int) -> Bytes:
        scales = scale.floats().reshape(-1, 1)[np.arange(start, stop) // weight.shape[-2]]
        with np.errstate(divide="ignore"):  # an infinite scale is refused when it is loaded
            return (1 / scales if is_divisor else scales).view(np.uint8)

    return replace(scale, type="F32", shape=(*weight.shape[:-1], 1), read=read)
