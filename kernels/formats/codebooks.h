// The codebook types, IQ1 to IQ3, and their blocks of 256 weights. Data only, so that ISA files can include it.
//
// A block holds no weights, but the index of a codeword for every four or eight. In IQ2 and IQ3 a codeword gives
// magnitudes, and each weight has a sign bit: weight = d / kDivisor * (2 scale + 1) * ±magnitude.
// Where eight weights have only seven sign bits, the eighth makes the number of minus signs even.
#pragma once

#include "formats/blocks.h"

namespace hm {

// The values that codewords are made of.
constexpr int8_t kIq1Levels[16] = {-1, 0, 1}, kIq2Levels[16] = {8, 25, 43};
constexpr int8_t kIq3XxsLevels[16] = {2, 6, 10, 14, 18, 22, 26, 31}, kIq3SLevels[16] = {1, 3, 5, 7, 9, 11, 13, 15};

template <int Count>
struct Codebook {
    // A codeword of four weights has their magnitudes as bytes. One of eight has the numbers of their levels as
    // nibbles, with weights i and i + 4 in byte i.
    uint32_t words[Count];
    // The same as two bytes of level numbers, for byte permutes. Of four weights, plane p has the nibbles of weights p
    // and p + 2. Of eight, it has the bit pairs of weights 4 p to 4 p + 3.
    alignas(64) uint8_t planes[2][Count];
};

struct Codebooks {
    Codebook<2048> iq1;
    Codebook<256> iq2_xxs, iq3_xxs;
    Codebook<512> iq2_xs, iq3_s;
    Codebook<1024> iq2_s;
};

// They are the `gguf` package's. The module fills them when it is imported, through `fill_codebooks` in format.h.
extern Codebooks codebooks;

// Groups of 32. `signs` is a 32-bit number: four sets of seven sign bits, under four bits of scale.
struct BlockIQ2_XXS {
    static constexpr int kDivisor = 8;
    Half d;
    struct {
        uint8_t indices[4], signs[4];
    } groups[8];
};

// Groups of 16, with a nibble of scale each. A code is nine bits of index, under seven sign bits.
struct BlockIQ2_XS {
    static constexpr int kDivisor = 8;
    Half d;
    uint16_t codes[32];
    uint8_t scales[8];
};

// Groups of 16, with a nibble of scale each. An index has a bit pair of `high` above its byte.
struct BlockIQ2_S {
    static constexpr int kDivisor = 8;
    Half d;
    uint8_t indices[32], signs[32], high[8], scales[8];
};

// Groups of 32, with `signs` as in IQ2_XXS. Its magnitudes are all even, so our codebook has their halves.
struct BlockIQ3_XXS {
    static constexpr int kDivisor = 2;
    Half d;
    uint8_t indices[64], signs[8][4];
};

// Groups of 32, with a nibble of scale each. An index has a bit of `high` above its byte.
struct BlockIQ3_S {
    static constexpr int kDivisor = 1;
    Half d;
    uint8_t indices[64], high[8], signs[32], scales[4];
};

// IQ1 has no signs: weight = d / 8 * (2 scale + 1) * (8 level ± 1), where a set shift bit picks the minus.

// Groups of 32. `high` holds the top three bits of four indices, then three bits of scale, then the shift bit.
struct BlockIQ1_S {
    static constexpr int kDivisor = 8;
    Half d;
    uint8_t indices[32];
    uint16_t high[8];
};

// Groups of 16. Each index has a nibble of `high`: its top three bits, under its shift bit. Each of `scales` holds
// three bits for each of four groups, under one nibble of the float16 d.
struct BlockIQ1_M {
    static constexpr int kDivisor = 8;
    uint8_t indices[32], high[16];
    uint16_t scales[4];
};

}  // namespace hm
