// Weight types, and their blocks exactly as GGUF files store them. Data only, so that ISA files can include it.
#pragma once

#include <cstdint>

namespace hm {

// clang-format off
enum class Type {
    F32, F16, BF16, I8,
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, IQ4_XS,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
    I4_32_BF16, I4_32, I4_256, Z4_32, Z4_128, Z8_32, Z8_128,
    MXFP4, NVFP4, Q2_0,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
};
// clang-format on
constexpr int kTypeCount = static_cast<int>(Type::IQ3_S) + 1;

using Half = uint16_t;  // IEEE binary16 bits

// In the blocks of 32, byte i of q holds weights i and i + 16, and bit i of `high` is weight i's fifth.

// weight = d * (q - 8). IQ4_NL is the same block with weight = d * kIq4Values[q].
// I4_32 and I4_32_BF16 are ours: they hold W4A8 and INT4 checkpoints exactly, whose scales float16 would round.
template <class Scale>
struct BlockNibbles {
    Scale d;
    uint8_t q[16];
};

constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// weight = d * q + m
struct BlockQ4_1 {
    Half d, m;
    uint8_t q[16];
};

// weight = d * (q - 16)
struct BlockQ5_0 {
    Half d;
    uint8_t high[4], q[16];
};

// weight = d * q + m
struct BlockQ5_1 {
    Half d, m;
    uint8_t high[4], q[16];
};

// weight = d * q
struct BlockQ8_0 {
    Half d;
    int8_t q[32];
};

// Eight IQ4_NL groups: weight = d * (scale - 32) * kIq4Values[q]. A scale is a nibble of `low` under two bits of
// `high`.
struct BlockIQ4_XS {
    Half d;
    uint16_t high;
    uint8_t low[4], q[8][16];
};

// Ours, for W4A8: weight = d * (q - 8), in eight runs laid out like the blocks of 32.
struct BlockI4_256 {
    float d;
    uint8_t q[8][16];
};

// Ours, for checkpoints with zero points, or with 8 bits: weight = d * (q - zero). `header` is the float32 d, with the
// signed byte `zero` in place of its lowest byte, which a float16 or bfloat16 scale does not need. Four-bit weights are
// unsigned, in runs laid out like the blocks of 32. Eight-bit ones are signed.
template <int Bits, int Weights>
struct BlockZeroPoint {
    uint32_t header;
    uint8_t q[Weights / 32][4 * Bits];
};

// Twice the values of a 4-bit float (E2M1).
constexpr int8_t kFp4Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// weight = 2^(exponent - 128) * kFp4Values[q]
struct BlockMXFP4 {
    uint8_t exponent, q[16];
};

// Four groups of 16, each under an unsigned 8-bit float (E4M3): weight = scale / 2 * kFp4Values[q]. Byte i of a group
// holds weights i and i + 8. The matrix has a further scale, which a tile keeps in its header.
struct BlockNVFP4 {
    uint8_t scales[4], q[4][8];
};

// weight = d * (q - 1), for 64 weights. Weight i is bit pair i % 4 of q[i / 4].
struct BlockQ2_0 {
    Half d;
    uint8_t q[16];
};

// Sixteen groups of 16: weight = d * scale * q - dmin * min. Weight 128 h + 32 r + i is bit pair r of q[32 h + i].
struct BlockQ2_K {
    uint8_t scales[16];  // the scale below the min
    uint8_t q[64];
    Half d, dmin;
};

// Sixteen groups of 16: weight = d * (scale - 32) * (q - 4). q is as in Q2_K, under bit 4 h + r of high[i].
struct BlockQ3_K {
    uint8_t high[32], q[64];
    uint8_t scales[12];  // group g: nibble g / 8 of byte g % 8, under bit pair g / 4 of byte 8 + g % 4
    Half d;
};

// Eight groups of 32: weight = d * scale[group] * q - dmin * min[group], with q of 4 bits, scale and min of 6.
struct BlockQ4_K {
    Half d, dmin;
    // Bytes 0-3 and 4-7: scales and mins of groups 0-3, with the top two bits of groups 4-7 above them.
    // Bytes 8-11: the low four bits of groups 4-7, the scale below the min.
    uint8_t scales[12];
    uint8_t q[128];  // each run of 32 bytes holds one group in its low nibbles and the next in its high ones
};

// Q4_K with a fifth bit: for weight i of group g, bit g of high[i].
struct BlockQ5_K {
    Half d, dmin;
    uint8_t scales[12], high[32], q[128];
};

// Sixteen groups of 16: weight = d * scales[group] * (q - 32), with q of 6 bits.
// Weight 128 h + 32 r + i has nibble r / 2 of low[64 h + 32 (r % 2) + i], under bit pair r of high[32 h + i].
struct BlockQ6_K {
    uint8_t low[128];
    uint8_t high[64];
    int8_t scales[16];
    Half d;
};

// In memory a matrix is a list of tiles. A tile is 16 rows whose blocks are interleaved, four bytes (or one number) at
// a time: what lies at byte `o` of row r's block moves to byte 16 o + r * width. So a 32-bit vector lane always belongs
// to one output row, no kernel needs a horizontal sum, and a tile is exactly as large as its rows were.
constexpr int kTileRows = 16;

// Leads each tile of a type with a scale for each row: output = (dot + bias) * scale. Only static W8A8 has biases.
struct TileHeader {
    float scale[kTileRows];
    int32_t bias[kTileRows];
};

}  // namespace hm
