// The codebook types, as layouts of 256. Once looked up, their weights are multiplied as a K-quant's are.
// In place of `weights`, a layout gives for each group of 32 weights:
//   indices(block, group, i, part)  the index of the group's codeword i; or, if kIndexBits is 8, those from 4 i on
//   signs(block, group, part)     a sign bit for each of the group's weights
//   step(codeword, half, masks)   four unsigned weights, from a codeword and from their signs as byte masks
#pragma once

#include "formats/codebooks.h"
#include "isa/simd/layouts_256.h"

namespace hm {
namespace {

// A block's 32-bit word number `number`, not counting the float16 d that leads it.
HM_INLINE Ints word(const uint8_t* block, int number, int part) {
    return load_step(block + kTileRows * sizeof(Half), number, part);
}

HM_INLINE Ints field(Ints x, int first, int bits) { return shifted_down(x, first) & ((1 << bits) - 1); }

// Four fields, `stride` bits apart, as the four bytes of each lane.
HM_INLINE Ints fields_as_bytes(Ints x, int first, int stride, int bits) {
    Ints bytes{};
    HM_UNROLL
    for (int i = 0; i < 4; ++i) bytes |= field(x, first + i * stride, bits) << 8 * i;
    return bytes;
}

HM_INLINE Ints odd_scales(Ints bytes) { return bytes + bytes + each_byte(1); }

// Adds the eighth sign to the seven in each byte.
HM_INLINE Ints with_eighth_signs(Ints bytes) {
    static constexpr int8_t kParity[16] = {0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0};
    return bytes | look_up(as_table(kParity, 0), mask_bytes(bytes ^ shifted_down(bytes, 4), 15));
}

template <class Block, int Groups, int CodewordWeights, int NarrowSteps, int Centre>
struct Codewords : Sizes256<Block, Groups, 8, NarrowSteps, Centre> {
    static constexpr bool kHasCodebook = true;
    static constexpr int kPackedTokens = 2, kIndexBits = 16, kCodewords = 32 / CodewordWeights;  // in a group of 32

    static HM_INLINE Floats unit(const uint8_t* block, int part) {
        return load_numbers<Type::F16>(block, part) * (1.f / Block::kDivisor);
    }
    static HM_INLINE Ints step(Ints codeword, bool half, Ints masks) {
        const Ints magnitudes = kCodewords == 8 ? codeword : look_up(as_table(kIq2Levels, 0), nibbles(codeword, half));
        return Ints(Bytes(magnitudes ^ masks) + (int8_t{Centre} - Bytes(masks)));
    }
};

// Each group has one word, with 28 sign bits under its scale.
template <int FirstWord, int Stride>
struct SignsAndScale {
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) {
        return with_eighth_signs(fields_as_bytes(word(block, FirstWord + Stride * group, part), 0, 7, 7));
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        Ints bytes{};
        HM_UNROLL
        for (int i = 0; i < 4; ++i)
            bytes |= shifted_down(word(block, FirstWord + Stride * (4 * quad + i), part), 28) << 8 * i;
        return odd_scales(bytes);
    }
};

template <int FirstWord>
struct NibbleScales {
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        return odd_scales(fields_as_bytes(word(block, FirstWord + quad / 2, part), quad % 2 * 16, 4, 4));
    }
};

template <>
struct Layout256<Type::IQ2_XXS> : Codewords<BlockIQ2_XXS, 8, 8, 1, 43>, SignsAndScale<1, 2> {
    static constexpr const uint32_t* kCodebook = codebooks.iq2_xxs;
    static constexpr int kIndexBits = 8;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) {
        return word(block, 2 * group, part);
    }
};

template <>
struct Layout256<Type::IQ2_XS> : Codewords<BlockIQ2_XS, 16, 8, 1, 43>, NibbleScales<16> {
    static constexpr const uint32_t* kCodebook = codebooks.iq2_xs;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return field(word(block, 2 * group + i / 2, part), i % 2 * 16, 9);
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) {
        Ints bytes{};
        HM_UNROLL
        for (int i = 0; i < 4; ++i) bytes |= field(word(block, 2 * group + i / 2, part), i % 2 * 16 + 9, 7) << 8 * i;
        return with_eighth_signs(bytes);
    }
};

template <>
struct Layout256<Type::IQ2_S> : Codewords<BlockIQ2_S, 16, 8, 1, 43>, NibbleScales<18> {
    static constexpr const uint32_t* kCodebook = codebooks.iq2_s;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return field(word(block, group, part), 8 * i, 8) |
               field(word(block, 16 + group / 4, part), group % 4 * 8 + 2 * i, 2) << 8;
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) { return word(block, 8 + group, part); }
};

template <>
struct Layout256<Type::IQ3_XXS> : Codewords<BlockIQ3_XXS, 8, 4, 4, kWrappingCentre>, SignsAndScale<16, 1> {
    static constexpr const uint32_t* kCodebook = codebooks.iq3_xxs;
    static constexpr int kIndexBits = 8;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return word(block, 2 * group + i, part);
    }
};

template <>
struct Layout256<Type::IQ3_S> : Codewords<BlockIQ3_S, 8, 4, 4, 15>, NibbleScales<26> {
    static constexpr const uint32_t* kCodebook = codebooks.iq3_s;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return field(word(block, 2 * group + i / 4, part), i % 4 * 8, 8) |
               field(word(block, 16 + group / 4, part), group % 4 * 8 + i, 1) << 8;
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) { return word(block, 18 + group, part); }
};

// In IQ1, `signs` gives each weight its shift bit.
template <class Block, int Groups>
struct ShiftedLevels : Codewords<Block, Groups, 8, 4, 9> {
    static constexpr const uint32_t* kCodebook = codebooks.iq1;

    static HM_INLINE Ints step(Ints codeword, bool half, Ints masks) {
        static constexpr int8_t kShiftedUp[16] = {-7, 1, 9};
        return Ints(Bytes(look_up(as_table(kShiftedUp, 9), nibbles(codeword, half))) + Bytes(masks) + Bytes(masks));
    }
};

template <>
struct Layout256<Type::IQ1_S> : ShiftedLevels<BlockIQ1_S, 8> {
    static HM_INLINE Ints high(const uint8_t* block, int group, int first, int bits, int part) {
        return field(word(block, 8 + group / 2, part), group % 2 * 16 + first, bits);
    }
    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return field(word(block, group, part), 8 * i, 8) | high(block, group, 3 * i, 3, part) << 8;
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) { return -high(block, group, 15, 1, part); }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        Ints bytes{};
        HM_UNROLL
        for (int i = 0; i < 4; ++i) bytes |= high(block, 4 * quad + i, 12, 3, part) << 8 * i;
        return odd_scales(bytes);
    }
};

// No float16 leads this block, so its words are its steps.
template <>
struct Layout256<Type::IQ1_M> : ShiftedLevels<BlockIQ1_M, 16> {
    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return field(load_step(block, group, part), 8 * i, 8) |
               field(load_step(block, 8 + group / 2, part), group % 2 * 16 + 4 * i, 3) << 8;
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) {
        return Ints(-Bytes(fields_as_bytes(load_step(block, 8 + group / 2, part), group % 2 * 16 + 3, 4, 1)));
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        return odd_scales(fields_as_bytes(load_step(block, 12 + quad / 2, part), quad % 2 * 16, 3, 3));
    }
    static HM_INLINE Floats unit(const uint8_t* block, int part) {
        Ints d{};
        HM_UNROLL
        for (int i = 0; i < 4; ++i) d |= field(load_step(block, 12 + i / 2, part), i % 2 * 16 + 12, 4) << 4 * i;
        const auto halves = __builtin_convertvector(d, VectorOf<Half, sizeof(Ints) / 2>::Type);
        return from_halves(&halves) * (1.f / BlockIQ1_M::kDivisor);
    }
};

// A block's indices and signs, taken apart in L1, since the indices must pass through scalar registers.
template <class Layout>
struct alignas(64) StagedCodewords {
    static constexpr int kSpanSteps = 8, kStepsPerSum = Layout::kStepsPerSum, kCodewords = Layout::kCodewords;
    static constexpr bool kHasByteIndices = Layout::kIndexBits == 8;

    Ints signs[8][kParts];
    // A 32-bit index for each codeword and row. Byte indices stay four to a word: one codeword's, of four rows.
    uint32_t indices[8][kHasByteIndices ? kCodewords / 4 : kCodewords][kTileRows];

    HM_INLINE explicit StagedCodewords(const uint8_t* block) {
        const Ints transposing = 0x0c080400 + (lane_numbers() & 3) * 0x01010101;
        HM_LOOP
        for (int group = 0; group < 8; ++group) {
            HM_UNROLL
            for (int part = 0; part < kParts; ++part) {
                signs[group][part] = Layout::signs(block, group, part);
                HM_UNROLL
                for (int i = 0; i < (kHasByteIndices ? kCodewords / 4 : kCodewords); ++i) {
                    const Ints own = Layout::indices(block, group, i, part);
                    store(indices[group][i] + part * kLanes, kHasByteIndices ? look_up(own, transposing) : own);
                }
            }
        }
    }

    HM_INLINE size_t index(int group, int i, int row) const {
        if (!kHasByteIndices) return indices[group][i][row];
        return indices[group][i / 4][row / 4 * 4 + i % 4] >> (row % 4 * 8) & 255;
    }

    // A plain load for each lane. On Zen 3 the gather instruction takes twice as long, and on Intel's older cores a fix
    // in the microcode has made it slower still.
    static HM_INLINE Ints weights(const uint8_t* bytes, int group, int step, int part) {
        const auto& staged = *reinterpret_cast<const StagedCodewords*>(bytes);
        Words codewords{};
        HM_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
            codewords[lane] = Layout::kCodebook[staged.index(group, step * kCodewords / 8, part * kLanes + lane)];
        return Layout::step(Ints(codewords), step % 2, bits_as_masks(staged.signs[group][part], step));
    }
};

}  // namespace
}  // namespace hm
