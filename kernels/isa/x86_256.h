// The primitives that AVX2 and AVX-VNNI share.
#pragma once

#include <immintrin.h>

#define HM_VECTOR_BYTES 32
#include "isa/simd/types.h"

namespace hm {
namespace {

constexpr int kRegisters = 16, kGroupTokens = 4, kFloatTokens = 6;
constexpr bool kSignedWeights = false;

// The float form is a pure load on AMD cores, where the integer one also takes a vector pipe.
HM_INLINE Ints broadcast(const void* four) { return Ints(_mm256_broadcast_ss(static_cast<const float*>(four))); }

HM_INLINE Ints opaque(Ints& x) {
    asm volatile("" : "+x"(x));
    return x;
}

HM_INLINE Ints madd(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
HM_INLINE Ints as_pairs(Shorts x) { return Ints(x); }
HM_INLINE Ints add_pairs(Ints total, Ints pairs, const int16_t* two) { return total + madd(pairs, broadcast(two)); }
HM_INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
HM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HM_INLINE Ints widen_bytes(const void* at) { return Ints(_mm256_cvtepu8_epi32(__m128i{load<long long>(at)})); }
HM_INLINE Ints widen_shorts(const void* at) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(at))); }
HM_INLINE Floats from_halves(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }

HM_INLINE void store_bytes(void* at, Ints x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    store(at, _mm_packs_epi16(shorts, shorts)[0]);
}

}  // namespace
}  // namespace hm
