"""The readers of tiles.py for the codebook types, whose blocks kernels/formats/codebooks.h describes.

`group` counts runs of 32 weights within the block, `i` is a weight of that group, and `body` follows the block's `d`.
"""

import triton
import triton.language as tl

from hetero_moe.devices.cuda.tile_fields import load_bytes, load_number, load_shorts, load_word


@triton.jit
def _level_number(codebook: tl.tensor, index: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.load(codebook + index) >> (i % 4 * 8 + i // 4 % 2 * 4) & 15


@triton.jit
def _iq2_magnitude(codebook: tl.tensor, index: tl.tensor, i: tl.tensor) -> tl.tensor:
    number = _level_number(codebook, index, i)
    return 8 + 17 * number + number // 2  # 8, 25, 43


@triton.jit
def _iq3_magnitude(codebook: tl.tensor, index: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.load(codebook + index) >> (i % 4 * 8) & 255


@triton.jit
def _with_eighth_sign(seven: tl.tensor) -> tl.tensor:
    parity = 0x6996 >> ((seven ^ seven >> 4) & 15) & 1
    return seven | parity << 7


@triton.jit
def _with_signs(magnitude: tl.tensor, signs: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.where(signs >> (i % 8) & 1 == 1, -magnitude, magnitude)


@triton.jit
def _iq2_xxs(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Like those below, it returns the weights' integer values and their scales."""
    word = load_word(tile, row, body + 8 * group + 4)
    magnitude = _iq2_magnitude(codebook, load_bytes(tile, row, body, 8 * group + i // 8), i)
    return _with_signs(magnitude, _with_eighth_sign(word >> (i // 8 * 7) & 127), i), word >> 28 & 15


@triton.jit
def _iq2_xs(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    code = load_shorts(tile, row, body, 8 * group + i // 8 * 2)
    scale = load_bytes(tile, row, body + 64, group) >> (i // 16 * 4) & 15
    return _with_signs(_iq2_magnitude(codebook, code & 511, i), _with_eighth_sign(code >> 9), i), scale


@triton.jit
def _iq2_s(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    high = load_bytes(tile, row, body + 64, group) >> (i // 8 * 2) & 3
    index = load_bytes(tile, row, body, 4 * group + i // 8) | high << 8
    signs = load_bytes(tile, row, body + 32, 4 * group + i // 8)
    scale = load_bytes(tile, row, body + 72, group) >> (i // 16 * 4) & 15
    return _with_signs(_iq2_magnitude(codebook, index, i), signs, i), scale


@triton.jit
def _iq3_xxs(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    word = load_word(tile, row, body + 64 + 4 * group)
    magnitude = _iq3_magnitude(codebook, load_bytes(tile, row, body, 8 * group + i // 4), i)
    return _with_signs(magnitude, _with_eighth_sign(word >> (i // 8 * 7) & 127), i), word >> 28 & 15


@triton.jit
def _iq3_s(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    high = load_bytes(tile, row, body + 64, group) >> (i // 4) & 1
    index = load_bytes(tile, row, body, 8 * group + i // 4) | high << 8
    signs = load_bytes(tile, row, body + 72, 4 * group + i // 8)
    scale = load_bytes(tile, row, body + 104, group // 2) >> (group % 2 * 4) & 15
    return _with_signs(_iq3_magnitude(codebook, index, i), signs, i), scale


@triton.jit
def _iq1_value(codebook: tl.tensor, index: tl.tensor, shift_bit: tl.tensor, i: tl.tensor) -> tl.tensor:
    return 8 * (_level_number(codebook, index, i) - 1) + 1 - 2 * shift_bit


@triton.jit
def _iq1_s(
    tile: tl.tensor, row: tl.tensor, body: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    high = load_shorts(tile, row, body + 32, 2 * group)
    index = load_bytes(tile, row, body, 4 * group + i // 8) | (high >> (i // 8 * 3) & 7) << 8
    return _iq1_value(codebook, index, high >> 15, i), high >> 12 & 7


@triton.jit
def _iq1_m(
    tile: tl.tensor, row: tl.tensor, block: tl.tensor, group: tl.tensor, i: tl.tensor, codebook: tl.tensor
) -> tl.tensor:
    """Its `d` is spread over its scales, so it returns the weights themselves."""
    high = load_bytes(tile, row, block + 32, 2 * group + i // 16) >> (i // 8 % 2 * 4) & 15
    index = load_bytes(tile, row, block, 4 * group + i // 8) | (high & 7) << 8
    scale = load_shorts(tile, row, block + 48, group // 2 * 2) >> (group % 2 * 6 + i // 16 * 3) & 7
    early = load_word(tile, row, block + 48)
    late = load_word(tile, row, block + 52)
    bits = (early >> 12 & 0xF) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000)
    d = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return d / 8 * (2 * scale + 1) * _iq1_value(codebook, index, high >> 3, i)


@triton.jit
def _led_by_d(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, codebook: tl.tensor, read: tl.constexpr,
    BYTES: tl.constexpr, DIVISOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    block = k // 256 * BYTES
    values, scales = read(tile, row, block + 2, k // 32 % 8, i, codebook)
    return load_number(tile, row, block, tl.float16) / DIVISOR * (2 * scales + 1) * values


@triton.jit
def read_codewords(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if TYPE == "IQ1_S":
        weights = _led_by_d(tile, row, k, i, codebook, _iq1_s, 50, 8)
    elif TYPE == "IQ1_M":
        weights = _iq1_m(tile, row, k // 256 * 56, k // 32 % 8, i, codebook)
    elif TYPE == "IQ2_XXS":
        weights = _led_by_d(tile, row, k, i, codebook, _iq2_xxs, 66, 8)
    elif TYPE == "IQ2_XS":
        weights = _led_by_d(tile, row, k, i, codebook, _iq2_xs, 74, 8)
    elif TYPE == "IQ2_S":
        weights = _led_by_d(tile, row, k, i, codebook, _iq2_s, 82, 8)
    elif TYPE == "IQ3_XXS":
        weights = _led_by_d(tile, row, k, i, codebook, _iq3_xxs, 98, 2)
    else:
        tl.static_assert(TYPE == "IQ3_S")
        weights = _led_by_d(tile, row, k, i, codebook, _iq3_s, 110, 1)
    return weights
