// Weight types, and their blocks exactly as GGUF files store them. Data only, so that ISA files can include it.
#pragma once

#include <cstdint>

namespace hm {

enum class Type { F32, F16, BF16, I8, Q8_0, Q4_K, Q6_K };
constexpr int kTypeCount = 7;

using Half = uint16_t;  // IEEE binary16 bits

// weight = d * q
struct BlockQ8_0 {
    Half d;
    int8_t q[32];
};

// Eight groups of 32: weight = d * scale[group] * q - dmin * min[group], with q of 4 bits, scale and min of 6.
struct BlockQ4_K {
    Half d, dmin;
    // Bytes 0-3 and 4-7: scales and mins of groups 0-3, with the top two bits of groups 4-7 above them.
    // Bytes 8-11: the low four bits of groups 4-7, the scale below the min.
    uint8_t scales[12];
    uint8_t q[128];  // each run of 32 bytes holds one group in its low nibbles and the next in its high ones
};

// Sixteen groups of 16: weight = d * scales[group] * (q - 32), with q of 6 bits.
// Weight 128 h + 32 r + i has nibble r / 2 of low[64 h + 32 (r % 2) + i], under bit pair r of high[32 h + i].
struct BlockQ6_K {
    uint8_t low[128];
    uint8_t high[64];
    int8_t scales[16];
    Half d;
};

static_assert(sizeof(BlockQ8_0) == 34 && sizeof(BlockQ4_K) == 144 && sizeof(BlockQ6_K) == 210);

// In memory a matrix is a list of tiles. A tile is 16 rows whose blocks are interleaved, four bytes (or one float) at
// a time: what lies at byte `o` of row r's block moves to byte 16 o + r * width. So a 32-bit vector lane always belongs
// to one output row, no kernel needs a horizontal sum, and a tile is exactly as large as its rows were.
constexpr int kTileRows = 16;

// Leads each I8 (W8A8) tile: output = (dot + bias) * scale * the token's scale.
struct TileHeaderI8 {
    float scale[kTileRows];
    int32_t bias[kTileRows];
};

}  // namespace hm
