// AVX-512 VNNI: a tile's 16 rows are one vector.
#pragma once

#ifdef HM_SIMDE
#include "tests/simde_avx512.h"
#else
#include <immintrin.h>
#endif

#define HM_VECTOR_BYTES 64
#include "isa/simd/wide_sums.h"

namespace hm {
namespace {

constexpr int kRegisters = 32, kGroupTokens = 6, kFloatTokens = 10;
constexpr bool kSignedWeights = false;

#ifdef HM_SIMDE
HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
HM_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
HM_INLINE Ints opaque(Ints& x) { return x; }
#else
// In assembly, because the compiler copies the sum around these instructions.
HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}
HM_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

HM_INLINE Ints opaque(Ints& x) {
    asm volatile("" : "+v"(x));
    return x;
}
#endif

HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool) {
    return mac_vectors(sum, weights, Ints{} + load<int32_t>(x + 4 * step));
}
HM_INLINE Ints as_pairs(Shorts x) { return Ints(x); }
HM_INLINE Ints add_pairs(Ints total, Ints pairs, const int16_t* two) {
    return add_pair_products(total, pairs, Ints{} + load<int32_t>(two));
}
HM_INLINE Ints add_quads(Ints total, Ints bytes, const int8_t* four) {
    return mac_vectors(total, bytes, Ints{} + load<int32_t>(four));
}
HM_INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }
HM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// With a full mask, because gcc 12 warns about the undefined vector inside its own unmasked forms.
HM_INLINE Ints widen_bytes(const void* at) { return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(at))); }
HM_INLINE Ints widen_shorts(const void* at) { return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(at))); }
HM_INLINE Floats from_halves(const void* at) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(at)); }
HM_INLINE void store_bytes(void* at, Ints x) { store(at, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }

}  // namespace
}  // namespace hm
