// AVX-512 VNNI: a tile's 16 rows are one vector.
#ifdef HM_SIMDE
#include "tests/simde_avx512.h"
#else
#include <immintrin.h>
#endif

#define HM_VECTOR_BYTES 64
#include "isa/simd/wide_sums.h"

namespace hm {
namespace {

constexpr int kRegisters = 32, kGroupTokens = 8, kFloatTokens = 8;
constexpr bool kSignedWeights = false;

HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}

#ifdef HM_SIMDE
HM_INLINE Ints opaque(Ints& x) { return x; }
HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool) {
    return mac_vectors(sum, weights, Ints{} + load<int32_t>(x + 4 * step));
}
#else
HM_INLINE Ints opaque(Ints& x) {
    asm volatile("" : "+v"(x));
    return x;
}

// In assembly, because the compiler does not fold the broadcast into the instruction, and copies the sum around it.
HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool fresh) {
    if (fresh) asm volatile("vpxord %x0, %x0, %x0" : "=v"(sum));
    const auto& four = *reinterpret_cast<const int8_t (*)[4]>(x + 4 * step);
    asm volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(four));
    return sum;
}
#endif

HM_INLINE Ints as_pairs(Shorts x) { return Ints(x); }
HM_INLINE Ints add_pairs(Ints total, Ints pairs, const int16_t* two) {
    return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(pairs), _mm512_set1_epi32(load<int32_t>(two))));
}
HM_INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }
HM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// With a full mask, because gcc 12 warns about the undefined vector inside its own unmasked forms.
HM_INLINE Ints widen_bytes(const void* at) { return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(at))); }
HM_INLINE Ints widen_shorts(const void* at) { return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(at))); }
HM_INLINE Floats from_halves(const void* at) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(at)); }
HM_INLINE void store_halves(void* at, Floats x) { store(at, _mm512_maskz_cvtps_ph(0xffff, x, 0)); }
HM_INLINE void store_bytes(void* at, Ints x) { store(at, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }

}  // namespace
}  // namespace hm

#include "isa/simd/table.h"

const hm::Isa hm::kAvx512Vnni = vector_isa("avx512_vnni");
