// The codebook types, as layouts of 256. Once looked up, their weights are multiplied as a K-quant's are.
// In place of `weights`, a layout gives for each group of 32 weights:
//   indices(block, group, i, part)   the low bytes of the indices of the group's codewords 4 i to 4 i + 3
//   high(block, group, i, part)      likewise their higher bits, if its codebook has over 256 entries
//   signs(block, group, part)        a sign bit for each of the group's weights
//   value(number, sign)              the weight that a level's number and a sign bit stand for
// codewords.h does the looking up.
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
    const Words fields = Words(x) >> first;
    Words bytes{};
    HM_UNROLL
    for (int i = 0; i < 4; ++i) bytes |= fields << i * (8 - stride) & ((1u << bits) - 1) << 8 * i;
    return Ints(bytes);
}

HM_INLINE Ints odd_scales(Ints bytes) { return bytes + bytes + each_byte(1); }

// Adds the eighth sign to the seven in each byte.
HM_INLINE Ints with_eighth_signs(Ints bytes) {
    static constexpr int8_t kParity[16] = {0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0};
    return bytes | look_up(as_table(kParity, 0), mask_bytes(bytes ^ shifted_down(bytes, 4), 15));
}

template <class Block, int Groups, int CodewordWeights, int NarrowSteps, int Centre>
struct Codewords : Sizes256<Block, Groups, 8, NarrowSteps, Centre> {
    static constexpr bool kHasCodebook = true, kHasSigns = true;
    static constexpr int kPackedTokens = kParts == 1 ? kGroupTokens : 2,
                         kCodewords = 32 / CodewordWeights;  // in a group of 32

    static HM_INLINE Floats unit(const uint8_t* block, int part) {
        return load_numbers<Type::F16>(block, part) * (1.f / Block::kDivisor);
    }
    static HM_INLINE Ints high(const uint8_t*, int, int, int) { return Ints{}; }
    static constexpr int value(int number, bool sign) { return sign ? -kIq2Levels[number] : kIq2Levels[number]; }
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
    static constexpr const auto& kCodebook = codebooks.iq2_xxs;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) {
        return word(block, 2 * group, part);
    }
};

template <>
struct Layout256<Type::IQ2_XS> : Codewords<BlockIQ2_XS, 16, 8, 1, 43>, NibbleScales<16> {
    static constexpr const auto& kCodebook = codebooks.iq2_xs;

    // The same field of the group's four codes.
    static HM_INLINE Ints fields(const uint8_t* block, int group, int first, int bits, int part) {
        const auto of_two = [&](int i) HM_LAMBDA {
            const Ints both = shifted_down(word(block, 2 * group + i, part), first) & ((1 << bits) - 1) * 0x10001;
            return (both | shifted_down(both, 8)) & 0xffff;
        };
        return of_two(0) | Ints(Words(of_two(1)) << 16);
    }
    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) {
        return fields(block, group, 0, 8, part);
    }
    static HM_INLINE Ints high(const uint8_t* block, int group, int, int part) {
        return fields(block, group, 8, 1, part);
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) {
        return with_eighth_signs(fields(block, group, 9, 7, part));
    }
};

template <>
struct Layout256<Type::IQ2_S> : Codewords<BlockIQ2_S, 16, 8, 1, 43>, NibbleScales<18> {
    static constexpr const auto& kCodebook = codebooks.iq2_s;

    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) { return word(block, group, part); }
    static HM_INLINE Ints high(const uint8_t* block, int group, int, int part) {
        return fields_as_bytes(word(block, 16 + group / 4, part), group % 4 * 8, 2, 2);
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) { return word(block, 8 + group, part); }
};

template <>
struct Layout256<Type::IQ3_XXS> : Codewords<BlockIQ3_XXS, 8, 4, 4, kWrappingCentre>, SignsAndScale<16, 1> {
    static constexpr const auto& kCodebook = codebooks.iq3_xxs;

    static constexpr int value(int number, bool sign) { return sign ? -kIq3XxsLevels[number] : kIq3XxsLevels[number]; }
    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return word(block, 2 * group + i, part);
    }
};

template <>
struct Layout256<Type::IQ3_S> : Codewords<BlockIQ3_S, 8, 4, 4, 15>, NibbleScales<26> {
    static constexpr const auto& kCodebook = codebooks.iq3_s;

    static constexpr int value(int number, bool sign) { return sign ? -kIq3SLevels[number] : kIq3SLevels[number]; }
    static HM_INLINE Ints indices(const uint8_t* block, int group, int i, int part) {
        return word(block, 2 * group + i, part);
    }
    static HM_INLINE Ints high(const uint8_t* block, int group, int i, int part) {
        return fields_as_bytes(word(block, 16 + group / 4, part), group % 4 * 8 + 4 * i, 1, 1);
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) { return word(block, 18 + group, part); }
};

// In IQ1, `signs` gives each weight its shift bit.
template <class Block, int Groups>
struct ShiftedLevels : Codewords<Block, Groups, 8, 4, 9> {
    static constexpr const auto& kCodebook = codebooks.iq1;
    static constexpr bool kHasSigns = false;

    static constexpr int value(int number, bool shifts_down) { return 8 * kIq1Levels[number] + (shifts_down ? -1 : 1); }
};

template <>
struct Layout256<Type::IQ1_S> : ShiftedLevels<BlockIQ1_S, 8> {
    // In the low 16 bits.
    static HM_INLINE Ints header(const uint8_t* block, int group, int part) {
        return shifted_down(word(block, 8 + group / 2, part), group % 2 * 16);
    }
    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) { return word(block, group, part); }
    static HM_INLINE Ints high(const uint8_t* block, int group, int, int part) {
        return fields_as_bytes(header(block, group, part), 0, 3, 3);
    }
    static HM_INLINE Ints signs(const uint8_t* block, int group, int part) {
        return -field(header(block, group, part), 15, 1);
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        Ints bytes{};
        HM_UNROLL
        for (int i = 0; i < 4; ++i) bytes |= field(header(block, 4 * quad + i, part), 12, 3) << 8 * i;
        return odd_scales(bytes);
    }
};

// No float16 leads this block, so its words are its steps.
template <>
struct Layout256<Type::IQ1_M> : ShiftedLevels<BlockIQ1_M, 16> {
    static HM_INLINE Ints indices(const uint8_t* block, int group, int, int part) {
        return load_step(block, group, part);
    }
    static HM_INLINE Ints high(const uint8_t* block, int group, int, int part) {
        return fields_as_bytes(load_step(block, 8 + group / 2, part), group % 2 * 16, 4, 3);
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

}  // namespace
}  // namespace hm
