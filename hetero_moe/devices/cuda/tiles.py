"""Reading the CPU's tiles on the card, as kernels/formats/blocks.h lays them out.

Each reader gives weights `k` to `k + 32` of some rows, as float32 [32, rows]. `tile` points to each row's tile, and
`row` is its number there; both are [1, rows].
"""

import triton
import triton.language as tl

from hetero_moe.devices.cuda.codebook_tiles import read_codewords
from hetero_moe.devices.cuda.tile_fields import load_bytes, load_number, load_word
from hetero_moe.devices.fused.mxfp4 import fp4_value, mxfp4_scale


@triton.jit
def _signed(byte: tl.tensor) -> tl.tensor:
    return (byte ^ 128) - 128


@triton.jit
def _nibble(tile: tl.tensor, row: tl.tensor, run: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Weight i of a block of 32, whose byte j holds weights j and j + 16."""
    return load_bytes(tile, row, run, i % 16) >> (i // 16 * 4) & 15


@triton.jit
def _q2_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 256 * 84
    scales = load_bytes(tile, row, block, (k % 256 + i) // 16)
    q = load_bytes(tile, row, block + 16, k // 128 % 2 * 32 + i) >> (k // 32 % 4 * 2) & 3
    step = load_number(tile, row, block + 80, tl.float16) * (scales & 15)
    return step * q - load_number(tile, row, block + 82, tl.float16) * (scales >> 4)


@triton.jit
def _q3_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 256 * 110
    group = (k % 256 + i) // 16
    scale = load_bytes(tile, row, block + 96, group % 8) >> (group // 8 * 4) & 15
    scale |= (load_bytes(tile, row, block + 104, group % 4) >> (group // 4 * 2) & 3) << 4
    q = load_bytes(tile, row, block + 32, k // 128 % 2 * 32 + i) >> (k // 32 % 4 * 2) & 3
    q |= (load_bytes(tile, row, block, i) >> (k // 32 % 8) & 1) << 2
    return load_number(tile, row, block + 108, tl.float16) * (scale - 32) * (q - 4)


@triton.jit
def _q4_or_q5_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, HIGH_BYTES: tl.constexpr) -> tl.tensor:
    block = k // 256 * (144 + HIGH_BYTES)
    group = k // 32 % 8
    scale = load_bytes(tile, row, block + 4, group % 4)
    least = load_bytes(tile, row, block + 8, group % 4)
    low = load_bytes(tile, row, block + 12, group % 4)
    scale = tl.where(group < 4, scale & 63, (low & 15) | (scale >> 6 << 4))
    least = tl.where(group < 4, least & 63, (low >> 4) | (least >> 6 << 4))
    q = load_bytes(tile, row, block + 16 + HIGH_BYTES, group // 2 * 32 + i) >> (group % 2 * 4) & 15
    if HIGH_BYTES:
        q |= (load_bytes(tile, row, block + 16, i) >> group & 1) << 4
    return load_number(tile, row, block, tl.float16) * scale * q - load_number(tile, row, block + 2, tl.float16) * least


@triton.jit
def _q6_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 256 * 210
    half = k // 128 % 2
    run = k // 32 % 4
    low = load_bytes(tile, row, block, half * 64 + run % 2 * 32 + i) >> (run // 2 * 4) & 15
    high = load_bytes(tile, row, block + 128, half * 32 + i) >> (2 * run) & 3
    scale = _signed(load_bytes(tile, row, block + 192, (k % 256 + i) // 16))
    return load_number(tile, row, block + 208, tl.float16) * scale * ((low | high << 4) - 32)


@triton.jit
def _nibbles(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, WEIGHTS: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    head: tl.constexpr = SCALE.primitive_bitwidth // 8
    block = k // WEIGHTS * (head + WEIGHTS // 2)
    q = _nibble(tile, row, block + head + k % WEIGHTS // 2, i)
    return load_number(tile, row, block, SCALE) * (q - 8)


@triton.jit
def _block_32(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, BITS: tl.constexpr, HAS_MIN: tl.constexpr
) -> tl.tensor:
    """Q4_1, Q5_0 and Q5_1."""
    HEAD: tl.constexpr = 4 if HAS_MIN else 2
    block = k // 32 * (HEAD + 4 * BITS)
    q = _nibble(tile, row, block + HEAD + 4 * (BITS - 4), i)
    if BITS == 5:
        q |= (load_bytes(tile, row, block + HEAD, i // 8) >> (i % 8) & 1) << 4
    scale = load_number(tile, row, block, tl.float16)
    return scale * q + load_number(tile, row, block + 2, tl.float16) if HAS_MIN else scale * (q - 16)


@triton.jit
def _q8_0(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 32 * 34
    return load_number(tile, row, block, tl.float16) * _signed(load_bytes(tile, row, block + 2, i))


@triton.jit
def _iq4_value(q: tl.tensor) -> tl.tensor:
    """kIq4Values. The lower eight are negative, and their sizes are four to a word, as are the upper eight."""
    word = tl.where(q < 8, tl.where(q < 4, 0x4153687F, 0x0A162331), tl.where(q < 12, 0x26190D01, 0x71594535))
    size = word >> (q % 4 * 8) & 127
    return tl.where(q < 8, -size, size)


@triton.jit
def _iq4_nl(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 32 * 18
    return load_number(tile, row, block, tl.float16) * _iq4_value(_nibble(tile, row, block + 2, i))


@triton.jit
def _iq4_xs(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 256 * 136
    group = k // 32 % 8
    high = tl.load(tile + 16 * (block + 2) + 2 * row + group // 4).to(tl.int32) >> (group % 4 * 2) & 3
    scale = (load_bytes(tile, row, block + 4, group // 2) >> (group % 2 * 4) & 15) | high << 4
    q = _nibble(tile, row, block + 8 + 16 * group, i)
    return load_number(tile, row, block, tl.float16) * (scale - 32) * _iq4_value(q)


@triton.jit
def _mxfp4(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 32 * 17
    return mxfp4_scale(tl.load(tile + 16 * block + row)) * fp4_value(_nibble(tile, row, block + 1, i))


@triton.jit
def _nvfp4(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = 8 + k // 64 * 36  # after the tile's header
    group = (k % 64 + i) // 16
    bits = load_bytes(tile, row, block, group)
    size = bits & 127
    normal = ((size << 20) + (119 << 23)).to(tl.float32, bitcast=True)
    scale = tl.where(bits == 127, 0, tl.where(size < 8, size.to(tl.float32) / 1024, normal))
    q = load_bytes(tile, row, block + 4, 8 * group + i % 8) >> (i // 8 % 2 * 4) & 15
    return load_number(tile, row, 0, tl.float32) * scale * fp4_value(q)


@triton.jit
def _q2_0(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 64 * 18
    q = load_bytes(tile, row, block + 2, (k % 64 + i) // 4) >> (i % 4 * 2) & 3
    return load_number(tile, row, block, tl.float16) * (q - 1)


@triton.jit
def _zero_point(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, BITS: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    block = k // WEIGHTS * (4 + WEIGHTS * BITS // 8)
    run = block + 4 + k % WEIGHTS * BITS // 8
    q = _nibble(tile, row, run, i) if BITS == 4 else _signed(load_bytes(tile, row, run, i))
    header = load_word(tile, row, block)
    return (header & -256).to(tl.float32, bitcast=True) * (q - _signed(header & 255))


@triton.jit
def read_tiles(tile: tl.tensor, row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, 32)[:, None]
    if codebook is not None:
        weights = read_codewords(tile, row, k, i, codebook, TYPE)
    elif TYPE == "Q2_K":
        weights = _q2_k(tile, row, k, i)
    elif TYPE == "Q3_K":
        weights = _q3_k(tile, row, k, i)
    elif TYPE == "Q4_K":
        weights = _q4_or_q5_k(tile, row, k, i, 0)
    elif TYPE == "Q5_K":
        weights = _q4_or_q5_k(tile, row, k, i, 32)
    elif TYPE == "Q4_1":
        weights = _block_32(tile, row, k, i, 4, True)
    elif TYPE == "Q5_0":
        weights = _block_32(tile, row, k, i, 5, False)
    elif TYPE == "Q5_1":
        weights = _block_32(tile, row, k, i, 5, True)
    elif TYPE == "Q8_0":
        weights = _q8_0(tile, row, k, i)
    elif TYPE == "IQ4_NL":
        weights = _iq4_nl(tile, row, k, i)
    elif TYPE == "IQ4_XS":
        weights = _iq4_xs(tile, row, k, i)
    elif TYPE == "Q6_K":
        weights = _q6_k(tile, row, k, i)
    elif TYPE == "MXFP4":
        weights = _mxfp4(tile, row, k, i)
    elif TYPE == "NVFP4":
        weights = _nvfp4(tile, row, k, i)
    elif TYPE == "Q2_0":
        weights = _q2_0(tile, row, k, i)
    elif TYPE == "Z4_32":
        weights = _zero_point(tile, row, k, i, 4, 32)
    elif TYPE == "Z4_128":
        weights = _zero_point(tile, row, k, i, 4, 128)
    elif TYPE == "Z8_32":
        weights = _zero_point(tile, row, k, i, 8, 32)
    elif TYPE == "Z8_128":
        weights = _zero_point(tile, row, k, i, 8, 128)
    elif TYPE == "Q4_0":
        weights = _nibbles(tile, row, k, i, 32, tl.float16)
    elif TYPE == "I4_32_BF16":
        weights = _nibbles(tile, row, k, i, 32, tl.bfloat16)
    elif TYPE == "I4_32":
        weights = _nibbles(tile, row, k, i, 32, tl.float32)
    else:
        tl.static_assert(TYPE == "I4_256")
        weights = _nibbles(tile, row, k, i, 256, tl.float32)
    return weights
