// AVX-512 on a CPU that has only AVX2, through SIMDe, with the few conversions that its releases lack.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>

template <class Out, class In, class Convert>
static Out lane_by_lane(In in, Convert convert) {
    Out out{};
    for (int i = 0; i < 16; ++i) out[i] = convert(in[i]);
    return out;
}

#define HM_SIXTEEN(T) T __attribute__((vector_size(16 * sizeof(T))))
typedef HM_SIXTEEN(int8_t) SixteenBytes;
typedef HM_SIXTEEN(uint8_t) SixteenUnsignedBytes;
typedef HM_SIXTEEN(uint16_t) SixteenShorts;
typedef HM_SIXTEEN(int32_t) SixteenInts;
typedef HM_SIXTEEN(float) SixteenFloats;

#define _mm512_maskz_cvtepu8_epi32(all, x) __builtin_convertvector(SixteenUnsignedBytes(x), SixteenInts)
#define _mm512_maskz_cvtepu16_epi32(all, x) __builtin_convertvector(SixteenShorts(x), SixteenInts)
#define _mm512_maskz_cvtepi32_epi8(all, x) __builtin_convertvector(SixteenInts(x), SixteenBytes)
#define _mm512_maskz_cvtph_ps(all, x) \
    lane_by_lane<SixteenFloats>(SixteenShorts(x), [](uint16_t h) { return _cvtsh_ss(h); })
