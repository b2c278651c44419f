"""Loading the fields of the CPU's tiles, as kernels/formats/blocks.h lays them out.

`tile` points to each row's tile, and `row` is its number there; both are [1, rows]. Offsets count a row's own bytes.
"""

import triton
import triton.language as tl


@triton.jit
def load_bytes(tile: tl.tensor, row: tl.tensor, run: tl.tensor, at: tl.tensor) -> tl.tensor:
    """From a run of words that starts at byte `run` of the row."""
    return tl.load(tile + 16 * (run + at // 4 * 4) + 4 * row + at % 4).to(tl.int32)


@triton.jit
def load_shorts(tile: tl.tensor, row: tl.tensor, run: tl.tensor, at: tl.tensor) -> tl.tensor:
    return load_bytes(tile, row, run, at) | load_bytes(tile, row, run, at + 1) << 8


@triton.jit
def load_word(tile: tl.tensor, row: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load((tile + 16 * at).to(tl.pointer_type(tl.int32)) + row)


@triton.jit
def load_number(tile: tl.tensor, row: tl.tensor, at: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load((tile + 16 * at).to(tl.pointer_type(TYPE)) + row).to(tl.float32)
