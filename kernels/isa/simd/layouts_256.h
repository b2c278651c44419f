// How to read a tiled block of 16 rows x 256 weights. A layout gives:
//   weights(block, span, step, part)  four unsigned weights a lane, from step `step` of the block's span number `span`
//   scales(block, quad, part)         the signed integer scales of four groups a lane, and `mins` likewise
//   kSpanSteps     after how many steps its shifts and masks repeat, so that the loop over spans need not be unrolled
//   kStepsPerSum   how many steps are summed before they are scaled: a group, or as many of it as fit in 16 bits
//   kCentre        what to subtract from each weight, or 0 if it has mins
//   kWraps         whether its sums start with the centre taken off: see BlockInput
//   kIsInOrder     whether a block is read from its start to its end
//   kPackedTokens  up to how many tokens it is multiplied as it is; for more, it is first unpacked into L1
//   unit(block, part), and with mins, min_unit(...)   the floats d and dmin
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

template <Type>
struct Layout256;

template <class Block, int Groups, int SpanSteps, int NarrowSteps, int Centre>
struct Sizes256 {
    static constexpr int kBytes = kTileRows * sizeof(Block), kGroups = Groups, kSpanSteps = SpanSteps;
    static constexpr int kStepsPerSum = kNarrowSums ? NarrowSteps : 64 / Groups;
    static constexpr int kCentre = Centre;
    static constexpr bool kWraps = kNarrowSums && Centre == kWrappingCentre;
    static constexpr bool kIsInOrder = false, kHasCodebook = false;
    // AVX2's small groups gain less from a trip through L1, and least where unpacking is just a shift and a mask.
    static constexpr int kPackedTokens = kParts == 1 ? 12 : !kNarrowSums ? 2 : NarrowSteps == 8 ? 12 : 4;

    static HM_INLINE Floats unit(const uint8_t* block, int part) {
        return load_numbers<sizeof(Block::d) == 4 ? Type::F32 : Type::F16>(block + kTileRows * offsetof(Block, d),
                                                                           part);
    }
    static HM_INLINE Floats min_unit(const uint8_t* block, int part) {
        return load_numbers<Type::F16>(block + kTileRows * offsetof(Block, dmin), part);
    }
};

template <>
struct Layout256<Type::Q2_K> : Sizes256<BlockQ2_K, 16, 32, 4, 0> {
    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        return move_bits(load_step(block, 4 + 8 * span + step % 8, part), step / 8 * 2, 0, 2);
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        return nibbles(load_step(block, quad, part), false);
    }
    static HM_INLINE Ints mins(const uint8_t* block, int quad, int part) {
        return nibbles(load_step(block, quad, part), true);
    }
};

template <>
struct Layout256<Type::Q3_K> : Sizes256<BlockQ3_K, 16, 32, 4, 4> {
    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        const Ints high = shifted_down(load_step(block, step % 8, part), 4 * span);
        return move_bits(load_step(block, 8 + 8 * span + step % 8, part), step / 8 * 2, 0, 2) |
               move_bits(high, step / 8, 2, 1);
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) {
        const Ints bits = nibbles(load_step(block, 24 + quad % 2, part), quad / 2) |
                          move_bits(load_step(block, 26, part), 2 * quad, 4, 2);
        return Ints(Bytes(bits) - 32);
    }
};

// The scales and mins of Q4_K and Q5_K.
struct SixBitScales {
    static HM_INLINE Ints field(const uint8_t* block, bool is_min, int quad, int part) {
        const Ints early = load_step(block, 1 + is_min, part);
        return quad ? nibbles(load_step(block, 3, part), is_min) | move_bits(early, 6, 4, 2) : mask_bytes(early, 63);
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) { return field(block, false, quad, part); }
    static HM_INLINE Ints mins(const uint8_t* block, int quad, int part) { return field(block, true, quad, part); }
};

template <>
struct Layout256<Type::Q4_K> : Sizes256<BlockQ4_K, 8, 16, 8, 0>, SixBitScales {
    static constexpr bool kIsInOrder = true;

    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        return nibbles(load_step(block, 4 + 8 * span + step % 8, part), step / 8);
    }
};

template <>
struct Layout256<Type::Q5_K> : Sizes256<BlockQ5_K, 8, 16, 4, 0>, SixBitScales {
    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        const Ints high = shifted_down(load_step(block, 4 + step % 8, part), 2 * span);
        return nibbles(load_step(block, 12 + 8 * span + step % 8, part), step / 8) | move_bits(high, step / 8, 4, 1);
    }
};

template <>
struct Layout256<Type::Q6_K> : Sizes256<BlockQ6_K, 16, 32, 4, 32> {
    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        return nibbles(load_step(block, 16 * span + step % 16, part), step / 16) |
               move_bits(load_step(block, 32 + 8 * span + step % 8, part), step / 8 * 2, 4, 2);
    }
    static HM_INLINE Ints scales(const uint8_t* block, int quad, int part) { return load_step(block, 48 + quad, part); }
};

template <>
struct Layout256<Type::I4_256> : Sizes256<BlockI4_256, 8, 8, 8, 8> {
    static constexpr bool kIsInOrder = true;

    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        return nibbles(load_step(block, 1 + 4 * span + step % 4, part), step / 4);
    }
    static HM_INLINE Ints scales(const uint8_t*, int, int) { return each_byte(1); }
};

}  // namespace
}  // namespace hm
