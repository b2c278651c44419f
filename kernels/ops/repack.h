// Other tools' quantized layers into our blocks. Each call runs on its caller's thread, and readers make many at once.
#pragma once

#include "formats/format.h"
#include "ops/context.h"

namespace hm {

// How a checkpoint packs a matrix's levels.
enum class Packing {
    // Two to a byte along a row, lowest first: compressed-tensors, MXFP4 and NVFP4.
    kAlongRows,
    // A byte holds one column of two rows: msModelSlim's W4A8.
    kRowPairs,
    // The rest are transposed, and in 32-bit words. In GPTQ's, a word holds eight or four columns of one row.
    kGptq4,
    kGptq8,
    // A word holds one column of eight rows, in the order 0, 2, 4, 6, 1, 3, 5, 7.
    kAwq,
};

// Gives each level a byte of its own.
void unpack_levels(Packing packing, Rows<const uint8_t> packed, Rows<uint8_t> levels);

// Makes blocks from each one's leading bytes, and from levels with a byte each. A level is stored XORed with `flip`.
void pack_blocks(const Format& format, Rows<const uint8_t> headers, Rows<const uint8_t> levels, uint8_t flip,
                 Rows<uint8_t> out);

// FP8 (E4M3) to bfloat16. Each of a row's scales covers `width` weights.
void widen_fp8(Rows<const uint8_t> weights, Rows<const float> scales, int width, Rows<uint16_t> out);

}  // namespace hm
