"""MXFP4 on a card: its values, and widening the CPU's tiles for a matmul that cannot read them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.runtime import empty

_TILES = 8  # that a program takes, so that it writes 256 bytes in a row
_RUNS = 4  # of 32 columns, at a time


@triton.jit
def fp4_value(q: tl.tensor) -> tl.tensor:
    """kFp4Values."""
    code = q & 7
    size = tl.where(code == 7, 12, tl.maximum(code, 2 * code - 4))  # 0, 1, 2, 3, 4, 6, 8, 12
    return tl.where(q > 7, -size, size).to(tl.float32)


@triton.jit
def mxfp4_scale(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(exponent.to(tl.int32) - 1, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _widen(
    data: tl.tensor, words: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, TILES: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """`data` and `words` are the same tiles. In a tile, a run is 16 exponents and then [4 words, 16 rows].

    Every address is linear in the four axes, which Ascend needs to move whole blocks and not single values."""
    RUN_BYTES: tl.constexpr = 16 * 17
    TILE_BYTES: tl.constexpr = COLS // 32 * RUN_BYTES
    slot = tl.program_id(0).to(tl.int64)
    word = tl.arange(0, 4)[None, :, None, None]
    tile = tl.program_id(1) * TILES + tl.arange(0, TILES)[None, None, :, None]
    row = tl.arange(0, 16)[None, None, None, :]
    data += slot * (ROWS // 16 * TILE_BYTES)
    words += slot * (ROWS // 16 * TILE_BYTES // 4)
    out += slot * (ROWS * COLS)
    for first_run in range(0, COLS // 32, RUNS):
        run = first_run + tl.arange(0, RUNS)[:, None, None, None]
        scales = mxfp4_scale(tl.load(data + tile * TILE_BYTES + run * RUN_BYTES + row))
        packed = tl.load(words + tile * (TILE_BYTES // 4) + run * (RUN_BYTES // 4) + 4 + word * 16 + row)
        for nibble in tl.static_range(8):
            column = run * 32 + word * 4 + (nibble // 2 + nibble % 2 * 16)
            tl.store(out + column * ROWS + tile * 16 + row, scales * fp4_value(packed >> 4 * nibble & 15))


def widened_tiles(tiles: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """From [slots, bytes] to [slots, cols, rows]."""
    out = empty(len(tiles), cols, rows, dtype=dtype)
    tiles_a_program = math.gcd(_TILES, rows // 16)
    runs = math.gcd(_RUNS, cols // 32)
    grid = len(tiles), rows // 16 // tiles_a_program
    _widen[grid](tiles, tiles.view(torch.int32), out, rows, cols, tiles_a_program, runs)
    return out
