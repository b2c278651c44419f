// Writing one matrix of a stack in a form that a card can multiply by. Each node's threads read their own tiles.
#pragma once

#include "ops/matrix.h"

namespace hm {

constexpr int kInt4Group = 32;  // the columns that share a scale

// Its tiles as they are, in order.
void copy_tiles(Context& context, const Matrix& matrix, int index, uint8_t* out);

// Rounded to int8: levels as [cols, rows], and a scale for each row.
void to_int8(Context& context, const Matrix& matrix, int index, Rows<int8_t> levels, float* scales);

// For a type with 16 evenly spaced levels in each group, which are kept: weight = (level + offset) * scale.
// `levels` is [cols, rows / 2], in two's complement, with an even row in the low nibble. The scales and the offsets are
// [groups, rows], in bfloat16 or else float16.
void to_int4(Context& context, const Matrix& matrix, int index, bool is_bfloat, Rows<uint8_t> levels,
             Rows<uint16_t> scales, Rows<uint16_t> offsets);

}  // namespace hm
