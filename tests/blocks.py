"""Random blocks of every weight type, with their values according to `gguf`."""

import gguf
import numpy as np

from hetero_moe.weights.tensor import BLOCKS

# Where each block type keeps its float16 scales, which must stay finite; every other byte may be anything.
_HALVES = {
    **{type: [0] for type in ("Q4_0", "Q5_0", "Q8_0", "Q2_0", "IQ4_NL", "IQ4_XS")},
    **{type: [0] for type in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")},
    **{type: [0, 2] for type in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q6_K": [208],
}
_ZERO_POINT_TYPES = ["Z4_32", "Z4_128", "Z8_32", "Z8_128"]
QUANTIZED = [*_HALVES, "IQ1_M", "MXFP4", "NVFP4", *_ZERO_POINT_TYPES]


def random_rows(rng, type, rows, cols, fill=None):
    """Rows as a file stores them, and their values. With `fill`, every byte but the scales' is that."""
    if type not in QUANTIZED:
        floats = rng.normal(0, 0.1, (rows, cols)).astype(np.float32)
        data = gguf.quantize(floats, gguf.GGMLQuantizationType[type]).view(np.uint8)
        return data, _values(type, data).astype(np.float64)
    weights, size = BLOCKS[type]
    blocks = rng.integers(0, 256, (rows * cols // weights, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in _HALVES.get(type, ()):
        blocks[:, at : at + 2] = rng.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if type == "IQ1_M":  # the top nibble of its float16
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    elif type == "MXFP4":
        blocks[:, 0] = rng.choice([0, 1, *range(115, 125)], len(blocks))
    elif type in _ZERO_POINT_TYPES:
        blocks[:, 1:4] = rng.normal(0, 1e-3, (len(blocks), 1)).astype(np.float32).view(np.uint8)[:, 1:]
    return blocks.reshape(rows, -1), _values(type, blocks).reshape(rows, cols).astype(np.float64)


def _values(type, blocks):
    if type == "Q2_0":  # as in llama.cpp, which is ahead of the package
        levels = (blocks[:, 2:, None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(len(blocks), -1)
        return blocks[:, :2].view(np.float16).astype(np.float32) * (levels - np.float32(1))
    if type in _ZERO_POINT_TYPES:  # as in docs/merged-format.md
        scales, zeros = (blocks[:, :4].view(np.uint32) >> 8 << 8).view(np.float32), blocks[:, :1].view(np.int8)
        runs = blocks[:, 4:].reshape(len(blocks), -1, 16)
        levels = np.concatenate([runs & 15, runs >> 4], 2) if type.startswith("Z4") else runs.view(np.int8)
        return scales * (levels.reshape(len(blocks), -1).astype(np.float32) - zeros)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])
