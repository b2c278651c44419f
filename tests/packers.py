"""Other tools' quantized layers, packed here in torch from their published layouts.

tools/real_packers.py checks our readers against the tools themselves.
"""

import json
import re

import torch

from tests import builders

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_words(levels, bits):
    """Unsigned levels into int32s along each row, lowest first."""
    return (levels.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).to(torch.int32)


def with_zero_points(weight, bits, group, dtype):
    """Unsigned levels, scales, unsigned zeros, and the floats that they stand for."""
    groups, top = weight.float().unflatten(1, (-1, group)), 2**bits - 1
    scale = ((groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / top).to(dtype)
    zeros = (-groups.amin(2, keepdim=True) / scale).round().clamp(0, top)
    zeros[0], zeros[1] = 0, top  # which wrap around in some formats
    levels = (groups / scale + zeros).round().clamp(0, top)
    return levels.flatten(1), scale[..., 0], zeros[..., 0], ((levels - zeros) * scale).flatten(1)


def as_fp4(weight, scales):
    """Pairs of codes, and the floats that they stand for."""
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight.float() / scales)[..., None] - FP4_VALUES).abs().argmin(2)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4_VALUES[codes] * scales


# Each of these returns the tensors to store, and the floats that they stand for.


def fp8(weight):
    rows = len(weight)  # the last block may be short
    blocks = torch.nn.functional.pad(weight.float(), (0, 0, 0, -rows % 128)).unflatten(0, (-1, 128))
    blocks = blocks.unflatten(2, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    parts = {"weight": stored.flatten(2).flatten(0, 1)[:rows], "weight_scale_inv": scale[:, 0, :, 0]}
    return parts, (stored.float() * scale).flatten(2).flatten(0, 1)[:rows].bfloat16().float()


def fp8_with_weight_scale(axis):
    """As compressed-tensors stores it: a scale for each row (axis 1), for the tensor (None), or for each block."""

    def convert(weight):
        if axis == "blocks":
            parts, floats = fp8(weight)
            return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, floats
        scale = (weight.float().abs().amax(axis, keepdim=True) if axis else weight.float().abs().max()) / 448
        stored = (weight.float() / scale).to(torch.float8_e4m3fn)
        parts = {"weight": stored, "weight_scale": scale, "input_scale": torch.ones(1)}
        return parts, (stored.float() * scale).bfloat16().float()

    return convert


def four_bits(weight, group, dtype=torch.float32):
    groups = weight.float().unflatten(1, (-1, group))
    scale = (groups.abs().amax(2, keepdim=True) / 7.9).to(dtype)
    levels = (groups / scale).round().clamp(-8, 7)
    return levels.flatten(1).to(torch.int8), scale[..., 0], (levels * scale).flatten(1)


def packed_int4(weight):
    levels, scale, floats = four_bits(weight, 32, torch.bfloat16)
    words = in_words(levels + 8, 4)
    return {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape).int()}, floats


def compressed(bits, group, is_symmetric=False, is_packed=True):
    def convert(weight):
        middle = 2 ** (bits - 1)
        levels, scale, zeros, floats = with_zero_points(weight, bits, group, torch.bfloat16)
        if is_symmetric:
            scales = scale.repeat_interleave(group, 1)
            levels = (weight.float() / scales + middle).round().clamp(0, 2 * middle - 1)
            floats = (levels - middle) * scales
        if is_packed:
            parts = {"weight_packed": in_words(levels, bits), "weight_zero_point": in_words(zeros.T, bits).T}
        else:
            parts = {"weight": (levels - middle).char(), "weight_zero_point": (zeros - middle).char()}
            parts |= {"input_scale": torch.ones(1), "input_zero_point": torch.zeros(1).char()}
        if is_symmetric:
            del parts["weight_zero_point"]
        return parts | {"weight_scale": scale}, floats

    return convert


def gptq(bits, group, less=1):
    """Its first format stores each zero `less` 1."""

    def convert(weight):
        levels, scale, zeros, floats = with_zero_points(weight, bits, group, torch.float16)
        parts = {"qweight": in_words(levels, bits).T, "qzeros": in_words((zeros.T - less) % 2**bits, bits)}
        return parts | {"scales": scale.T, "g_idx": torch.arange(weight.shape[1]).int() // group}, floats

    convert.config = {"quant_method": "gptq", "desc_act": False, "checkpoint_format": "gptq" if less else "gptq_v2"}
    return convert


def gptq_as_qwen_has_it(weight):
    """It declares the first format, and stores the zero points as the second does."""
    levels, scale, floats = four_bits(weight, 128, torch.float16)
    qzeros = in_words(torch.full_like(scale, 8).T, 4)
    return {"qweight": in_words(levels + 8, 4).T, "qzeros": qzeros, "scales": scale.T}, floats


gptq_as_qwen_has_it.config = {"quant_method": "gptq", "sym": True}


def auto_round(dialect, packing_format):
    def convert(weight):
        return dialect(weight)

    convert.config = {"quant_method": "auto-round", "sym": False, "packing_format": packing_format}
    return convert


def mxfp8(weight):
    """As msModelSlim stores it."""
    exponents = weight.float().unflatten(1, (-1, 32)).abs().amax(2).log2().floor() - 7
    scales = (2.0**exponents).repeat_interleave(32, 1)
    stored = (weight.float() / scales).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": (exponents + 127).byte()}, stored.float() * scales


def fp8_by_modelopt(weight):
    parts, floats = fp8(weight)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"][:, None, :, None]}, floats


def awq(weight):
    levels, scale, zeros, floats = with_zero_points(weight, 4, 128, torch.float16)
    qweight, qzeros = (in_words(each.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4) for each in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, floats


awq.config = {"quant_method": "awq", "version": "GEMM"}


def mxfp4(names=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu)):
    """As DeepSeek-V4 has it, by default."""

    def convert(weight):
        exponents = weight.float().unflatten(1, (-1, 32)).abs().amax(2).log2().floor() - 2
        pairs, floats = as_fp4(weight, 2**exponents)
        return {names[0]: pairs.view(dtypes[0]), names[1]: (exponents + 127).byte().view(dtypes[1])}, floats

    return convert


def nvfp4(by_modelopt):
    def convert(weight):
        overall = 2 ** (weight.float().abs().max() / 6 / 256).log2().ceil() * 2 ** torch.randint(3, ())
        scale = (weight.float().unflatten(1, (-1, 16)).abs().amax(2) / 6 / overall).to(torch.float8_e4m3fn)
        pairs, floats = as_fp4(weight, scale.float() * overall)
        if by_modelopt:
            parts = {"weight": pairs, "weight_scale_2": overall, "input_scale": torch.tensor(1.0)}
        else:
            parts = {
                "weight_packed": pairs,
                "weight_global_scale": 1 / overall[None],
                "input_global_scale": torch.ones(1),
            }
        return parts | {"weight_scale": scale}, floats

    return convert


def fp8_with_exponents(weight):
    """As DeepSeek-V4 has its other layers."""
    exponents = torch.randint(-12, -9, (len(weight) // 128, weight.shape[1] // 128))
    scales = (2.0**exponents).repeat_interleave(128, 0).repeat_interleave(128, 1)
    stored = (weight.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": stored, "scale": (exponents + 127).byte().view(torch.float8_e8m0fnu)}, stored.float() * scales


def w4a8(packed, group=256):
    def convert(weight):
        levels, scale, floats = four_bits(weight, group)
        parts = {"weight": levels, "weight_scale": scale, "weight_offset": torch.zeros(len(weight), 1)}
        if group < weight.shape[1]:
            parts["weight_scale"] = first = 2.0 ** -torch.randint(3, 9, (len(weight), 1))
            parts |= {"weight_scale_second": scale / first, "weight_offset_second": torch.zeros_like(scale)}
        if packed:
            parts |= {"weight": levels[0::2] & 15 | levels[1::2] << 4, "scale_bias": 8 * floats.sum(1, keepdim=True)}
        return parts, floats

    return convert


def static_w8a8(weight):
    parts = builders.static_w8a8(weight, input_scale=2**-5)
    return parts, parts["weight"] * parts["deq_scale"][:, None] * 2**5


def convert(source, folder, dialect, declared=None, layers=r"\.experts\."):
    """Returns the checkpoint with its experts in this dialect, and a float one with the values that they stand for."""
    floats = {}

    def edit(tensors):
        for name in [name for name in tensors if re.search(layers, name)]:
            parts, floats[name] = dialect(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}

    stored = builders.edited_copy(source, folder / "stored", edit)
    if hasattr(dialect, "config"):
        builders.edit_json(stored / "config.json", quantization_config=dialect.config)
    if declared:
        (stored / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(floats, declared)))
    return stored, builders.edited_copy(source, folder / "meant", lambda tensors: tensors.update(floats))
