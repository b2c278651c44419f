// NEON with the dot product, which every Kunpeng 920 has.
#pragma once

#include <arm_neon.h>

#define HM_VECTOR_BYTES 16
#define HM_TABLE_BYTES 64
#include "isa/simd/wide_sums.h"

namespace hm {
namespace {

constexpr int kRegisters = 32, kGroupTokens = 4, kFloatTokens = 4;
constexpr bool kSignedWeights = true;

HM_INLINE Ints opaque(Ints& x) {
    asm volatile("" : "+w"(x));
    return x;
}

HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) { return vdotq_s32(sum, int8x16_t(weights), int8x16_t(x)); }

// By lane, so one load of activations serves four steps and nothing is broadcast.
HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool) {
    const int8x16_t four = int8x16_t(weights), sixteen = vld1q_s8(x + step / 4 * 16);
    if (step % 4 == 0) return vdotq_laneq_s32(sum, four, sixteen, 0);
    if (step % 4 == 1) return vdotq_laneq_s32(sum, four, sixteen, 1);
    if (step % 4 == 2) return vdotq_laneq_s32(sum, four, sixteen, 2);
    return vdotq_laneq_s32(sum, four, sixteen, 3);
}

// The four rows' first shorts, then their second ones.
HM_INLINE Ints as_pairs(Shorts x) { return Ints(__builtin_shuffle(x, Shorts{0, 2, 4, 6, 1, 3, 5, 7})); }
HM_INLINE Ints add_pairs(Ints total, Ints pairs, const int16_t* two) {
    const int16x4_t both = vcreate_s16(load<uint32_t>(two));
    return vmlal_high_lane_s16(vmlal_lane_s16(total, vget_low_s16(int16x8_t(pairs)), both, 0), int16x8_t(pairs), both,
                               1);
}

HM_INLINE Ints add_quads(Ints total, Ints bytes, const int8_t* four) {
    return mac_vectors(total, bytes, Ints{} + load<int32_t>(four));
}

HM_INLINE Ints look_up(Ints table, Ints indices) { return Ints(vqtbl1q_s8(int8x16_t(table), uint8x16_t(indices))); }
HM_INLINE Bytes look_up_wide(const uint8_t* table, Bytes indices) {
    return Bytes(vqtbl4q_u8(vld1q_u8_x4(table), uint8x16_t(indices & 63)));
}
HM_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HM_INLINE Ints widen_bytes(const void* at) {
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(at))))));
}
HM_INLINE Ints widen_shorts(const void* at) { return Ints(vmovl_u16(load<uint16x4_t>(at))); }
HM_INLINE Floats from_halves(const void* at) { return vcvt_f32_f16(load<float16x4_t>(at)); }
HM_INLINE void store_bytes(void* at, Ints x) { store(at, look_up(x, Ints{0x0c080400})[0]); }

}  // namespace
}  // namespace hm
