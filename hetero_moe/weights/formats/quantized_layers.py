"""Quantized layers of other tools' safetensors, rewritten lazily into the types that we run.

Four-bit layers become block types of our own (see kernels/formats/blocks.h) that hold the same integers under the
same scales, so nothing is rounded twice.
"""

from collections.abc import Callable

import numpy as np

from hetero_moe.errors import InputError
from hetero_moe.weights.tensor import BLOCKS, FLOAT_TYPES, Bytes, Floats, Parts, Tensor, as_column, decode, to_bfloat16

_MODELSLIM_TYPES = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")
_FP8_BLOCK = 128
# Looking each byte up is several times faster than converting it.
_FP8_VALUES = decode("F8_E4M3", np.arange(256, dtype=np.uint8)).astype(np.float32)


def normalize(parts: Parts, declared: object) -> Parts:
    """`declared` is the layer's type in msModelSlim's description, if there is one."""
    if "weight_packed" in parts:
        return _from_packed_int4(dict(parts))
    if "weight" not in parts:
        return parts
    if declared is not None and declared not in _MODELSLIM_TYPES:
        raise InputError(
            f"{parts['weight'].origin} is {declared}, which is not supported ({', '.join(_MODELSLIM_TYPES)} are)"
        )
    if declared == "W4A8_DYNAMIC":
        return _from_w4a8(dict(parts))
    return _from_fp8(dict(parts)) if parts["weight"].type == "F8_E4M3" else parts


def _take(parts: Parts, suffix: str, types: tuple[str, ...], beside: Tensor) -> Tensor:
    if suffix not in parts:
        raise InputError(f"{beside.origin} comes without its {suffix}")
    tensor = parts.pop(suffix)
    if tensor.type not in types or len(tensor.shape) != 2 or 0 in tensor.shape:
        raise InputError(f"{tensor.origin} is {tensor.type} {tensor.shape}; expected a matrix of {' or '.join(types)}")
    return tensor


def _misfit(scale: Tensor, weight: Tensor) -> InputError:
    return InputError(f"{scale.origin} has the shape {scale.shape}, which does not fit a weight of {weight.shape}")


def _from_fp8(parts: Parts) -> Parts:
    """To bfloat16, as DeepSeek's own conversion does. One scale covers 128 x 128 weights, a row, or the whole tensor.
    Despite its name, DeepSeek's weight_scale_inv multiplies the weights, as compressed-tensors' weight_scale does."""
    weight = _take(parts, "weight", ("F8_E4M3",), parts["weight"])
    suffix = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
    if suffix in parts and parts[suffix].shape in ((), (1,), (weight.rows,)):
        parts[suffix] = as_column(parts[suffix])
    scale = _take(parts, suffix, FLOAT_TYPES, weight)
    parts.pop("input_scale", None)  # for FP8 activations, which we do not use
    spans = [(_FP8_BLOCK, _FP8_BLOCK), (1, weight.cols), (weight.rows, weight.cols)]
    fitting = [
        (high, wide) for high, wide in spans if scale.shape == (-(-weight.rows // high), -(-weight.cols // wide))
    ]
    if not fitting:
        raise _misfit(scale, weight)
    high, wide = fitting[0]

    def read(start: int, stop: int) -> Bytes:
        scales = scale.floats()[np.arange(start, stop) // high].repeat(wide, axis=1)[:, : weight.cols]
        return to_bfloat16(_FP8_VALUES.take(weight.read(start, stop)) * scales)

    return {**parts, "weight": Tensor("BF16", weight.shape, weight.origin, read)}


def _int4_blocks(
    weight: Tensor,
    shape: tuple[int, int],
    groups: int,
    bfloat16: bool,
    read: Callable[[int, int], tuple[Bytes, Floats]],
) -> Tensor:
    """`read` gives some rows' levels (0 to 15, for -8 to 7) and their `groups` scales each."""
    group, rest = divmod(shape[1], groups)
    if rest or group % 32:
        raise InputError(f"{weight.origin}: rows of {shape[1]} in {groups} groups are not in whole runs of 32")
    type = "I4_256" if group % 256 == 0 else "I4_32_BF16" if bfloat16 else "I4_32"
    size = BLOCKS[type][0]

    def read_blocks(start: int, stop: int) -> Bytes:
        levels, scales = read(start, stop)
        runs = np.ascontiguousarray(levels).view(np.uint64).reshape(-1, 2, 2)  # eight at a time
        nibbles = (runs[:, 0] | runs[:, 1] << np.uint64(4)).view(np.uint8).reshape(-1, size // 2)
        scales = scales.repeat(group // size, axis=1).reshape(-1, 1)
        lead = to_bfloat16(scales) if type == "I4_32_BF16" else scales.view(np.uint8)
        return np.concatenate([lead, nibbles], axis=1).reshape(stop - start, -1)

    return Tensor(type, shape, weight.origin, read_blocks)


def _rows(tensor: Tensor, start: int, stop: int) -> Floats:
    return decode(tensor.type, tensor.read(start, stop)).astype(np.float32)


def _from_packed_int4(parts: Parts) -> Parts:
    """compressed-tensors: eight levels to an int32 along the row, lowest first."""
    packed = _take(parts, "weight_packed", ("I32",), parts["weight_packed"])
    scale = _take(parts, "weight_scale", FLOAT_TYPES, packed)
    parts.pop("weight_shape", None)  # the model's config gives it
    if scale.rows != packed.rows:
        raise _misfit(scale, packed)

    def read(start: int, stop: int) -> tuple[Bytes, Floats]:
        pairs = packed.read(start, stop).astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8), _rows(scale, start, stop)

    return {
        **parts,
        "weight": _int4_blocks(packed, (packed.rows, 8 * packed.cols), scale.cols, scale.type == "BF16", read),
    }


def _from_w4a8(parts: Parts) -> Parts:
    """msModelSlim: two's complement, with two rows to a row of bytes, or in older exports one."""
    weight = _take(parts, "weight", ("I8",), parts["weight"])
    scale = _take(parts, "weight_scale", FLOAT_TYPES, weight)
    second = _take(parts, "weight_scale_second", FLOAT_TYPES, weight) if "weight_scale_second" in parts else None
    offsets = [
        _take(parts, key, (*FLOAT_TYPES, "I8"), weight) for key in list(parts) if key.startswith("weight_offset")
    ]
    parts.pop("scale_bias", None)  # corrects the NPU kernel's own arithmetic; no part of the model
    for each in (scale, second, *offsets):
        if each and (each.rows != scale.rows or scale.rows not in (weight.rows, 2 * weight.rows) or scale.cols != 1):
            raise _misfit(each, weight)

    def read(start: int, stop: int) -> tuple[Bytes, Floats]:
        for offset in offsets:
            if _rows(offset, start, stop).any():
                raise InputError(f"{offset.origin} is not zero; W4A8 weights must be symmetric")
        if scale.rows == weight.rows:
            levels = weight.read(start, stop) + np.uint8(8)
            if levels.max() > 15:
                raise InputError(f"{weight.origin} is declared W4A8, but holds values beyond four bits")
        else:
            both = weight.read(start // 2, (stop + 1) // 2) ^ np.uint8(0x88)
            levels = np.stack([both & 15, both >> 4], axis=1).reshape(-1, weight.cols)[start % 2 :][: stop - start]
        return levels, _rows(scale, start, stop) * (_rows(second, start, stop) if second else 1)

    return {
        **parts,
        "weight": _int4_blocks(weight, (scale.rows, weight.cols), second.cols if second else 1, False, read),
    }
