"""Reading the CPU's tiles on the card, as kernels/formats/blocks.h lays them out.

Each reader gives weights `k` to `k + 32` of some rows, as float32 [32, rows]. `tile` points to each row's tile, and
`row` is its number there; both are [1, rows].
"""

import triton
import triton.language as tl


@triton.jit
def _bytes(tile: tl.tensor, row: tl.tensor, run: tl.tensor, at: tl.tensor) -> tl.tensor:
    """From a run of words that starts at byte `run` of the row."""
    return tl.load(tile + 16 * (run + at // 4 * 4) + 4 * row + at % 4).to(tl.int32)


@triton.jit
def _number(tile: tl.tensor, row: tl.tensor, at: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load((tile + 16 * at).to(tl.pointer_type(TYPE)) + row).to(tl.float32)


@triton.jit
def _q4_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block, group = k // 256 * 144, k // 32 % 8
    scale, least = _bytes(tile, row, block + 4, group % 4), _bytes(tile, row, block + 8, group % 4)
    low = _bytes(tile, row, block + 12, group % 4)
    scale = tl.where(group < 4, scale & 63, (low & 15) | (scale >> 6 << 4))
    least = tl.where(group < 4, least & 63, (low >> 4) | (least >> 6 << 4))
    q = _bytes(tile, row, block + 16, group // 2 * 32 + i) >> (group % 2 * 4) & 15
    return _number(tile, row, block, tl.float16) * scale * q - _number(tile, row, block + 2, tl.float16) * least


@triton.jit
def _q6_k(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block, half, run = k // 256 * 210, k // 128 % 2, k // 32 % 4
    low = _bytes(tile, row, block, half * 64 + run % 2 * 32 + i) >> (run // 2 * 4) & 15
    high = _bytes(tile, row, block + 128, half * 32 + i) >> (2 * run) & 3
    scale = (_bytes(tile, row, block + 192, (k % 256 + i) // 16) ^ 128) - 128
    return _number(tile, row, block + 208, tl.float16) * scale * ((low | high << 4) - 32)


@triton.jit
def _nibbles(
    tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor, WEIGHTS: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    head: tl.constexpr = SCALE.primitive_bitwidth // 8
    block = k // WEIGHTS * (head + WEIGHTS // 2)
    q = _bytes(tile, row, block + head, k % WEIGHTS // 2 + i % 16) >> (i // 16 * 4) & 15
    return _number(tile, row, block, SCALE) * (q - 8)


@triton.jit
def _mxfp4(tile: tl.tensor, row: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    block = k // 32 * 17
    q = _bytes(tile, row, block + 1, i % 16) >> (i // 16 * 4) & 15
    code = q & 7
    size = tl.where(code == 7, 12, tl.maximum(code, 2 * code - 4))  # 0, 1, 2, 3, 4, 6, 8, 12
    exponent = tl.maximum(tl.load(tile + 16 * block + row).to(tl.int32) - 1, 0)
    return (exponent << 23).to(tl.float32, bitcast=True) * tl.where(q > 7, -size, size)


@triton.jit
def read_tiles(tile: tl.tensor, row: tl.tensor, k: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, 32)[:, None]
    if TYPE == "Q4_K":
        weights = _q4_k(tile, row, k, i)
    elif TYPE == "Q6_K":
        weights = _q6_k(tile, row, k, i)
    elif TYPE == "MXFP4":
        weights = _mxfp4(tile, row, k, i)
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
