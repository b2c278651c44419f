"""FP8 layers become bfloat16, as in DeepSeek's own conversion."""

from dataclasses import replace

import numpy as np

from hetero_moe import _kernels
from hetero_moe.weights.formats.quantized.parts import float_rows, misfit, take
from hetero_moe.weights.tensor import FLOAT_TYPES, Bytes, Parts, Tensor, as_column

_BLOCKS = (128, 128), (32, 32), (1, 32)  # the rows and columns under one scale, unless it is a row's or the tensor's


def from_fp8(parts: Parts) -> Parts:
    """Despite its name, DeepSeek's weight_scale_inv multiplies the weights, as the others' scales do."""
    weight = take(parts, "weight", ("F8_E4M3",), parts["weight"])
    suffix = next((each for each in ("weight_scale", "scale") if each in parts), "weight_scale_inv")
    if suffix in parts and parts[suffix].shape in ((), (1,), (weight.rows,)):
        parts[suffix] = as_column(parts[suffix])
    scale = take(parts, suffix, (*FLOAT_TYPES, "F8_E8M0", "U8"), weight)
    scale = replace(scale, type="F8_E8M0") if scale.type == "U8" else scale
    parts.pop("input_scale", None)  # for FP8 activations, which we do not use
    spans = [*_BLOCKS, (1, weight.cols), (weight.rows, weight.cols)]
    fitting = [
        (high, wide) for high, wide in spans if scale.shape == (-(-weight.rows // high), -(-weight.cols // wide))
    ]
    if not fitting:
        raise misfit(scale, weight)
    high, wide = fitting[0]

    def read(start: int, stop: int) -> Bytes:
        bands = np.arange(start, stop) // high
        scales = float_rows(scale, int(bands[0]), int(bands[-1]) + 1)[bands - bands[0]]
        _kernels.widen_fp8(
            weight.read(start, stop), scales, wide, out := np.empty((stop - start, weight.cols), np.uint16)
        )
        return out.view(np.uint8)

    return {**parts, "weight": Tensor("BF16", weight.shape, weight.origin, read)}
