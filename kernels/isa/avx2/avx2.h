// What the AVX2 files share. They include no header with inline code outside this namespace: the linker could keep the
// AVX2 copy of such a function for callers on any CPU.
#pragma once

#if !defined(__AVX2__) || !defined(__FMA__) || !defined(__F16C__)
#error "compile this folder with -mavx2 -mfma -mf16c"
#endif

#include <immintrin.h>

#include "isa/isa.h"

#define HM_INLINE inline __attribute__((always_inline))
#define HM_UNROLL _Pragma("GCC unroll 64")
#define HM_LOOP _Pragma("GCC unroll 1")

namespace hm::avx2 {

using Ints = __m256i;
using Floats = __m256;

// A tile's 16 rows are two vectors, called halves. One cache line, a step, holds four bytes of each row.
constexpr int kStepBytes = 64;

extern const Encoder kEncoder256, kEncoder32, kEncoder32Wide, kEncoderRow;

template <Type>
void multiply_floats(const TileJob& job);
template <Type>
void multiply_256(const TileJob& job);
template <Type>
void multiply_32(const TileJob& job);
template <Type>
void multiply_bytes(const TileJob& job);
void multiply_w8a8(const TileJob& job);

HM_INLINE Ints load(const void* at) { return _mm256_loadu_si256(static_cast<const Ints*>(at)); }
HM_INLINE __m128i load_128(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
HM_INLINE Ints load_step(const uint8_t* data, int step, int half) { return load(data + kStepBytes * step + 32 * half); }
// Into L2, which has several times as many misses in flight as L1.
HM_INLINE void prefetch(const uint8_t* at) { __builtin_prefetch(at, 0, 2); }

// Four bytes in every lane. The float form is a pure load on AMD cores, where the integer one also takes a vector pipe.
HM_INLINE Ints broadcast(const void* at) {
    return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(at)));
}

HM_INLINE Ints mask_bytes(Ints x, int mask) { return _mm256_and_si256(x, _mm256_set1_epi8(static_cast<char>(mask))); }
HM_INLINE Ints even_signed_bytes(Ints x) { return _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8); }
HM_INLINE Ints odd_signed_bytes(Ints x) { return _mm256_srai_epi16(x, 8); }

// The low or the high nibble of each byte.
HM_INLINE Ints nibbles(Ints x, bool high) { return mask_bytes(high ? _mm256_srli_epi16(x, 4) : x, 15); }

// Moves bit `from` of each byte to bit `to`, and keeps `count` bits from there up.
HM_INLINE Ints move_bits(Ints x, int from, int to, int count) {
    const Ints moved = from < to ? _mm256_slli_epi16(x, to - from) : _mm256_srli_epi16(x, from - to);
    return mask_bytes(moved, ((1 << count) - 1) << to);
}

// One number for each of eight rows.
template <Type kType>
HM_INLINE Floats load_numbers(const uint8_t* data, int half) {
    if (kType == Type::F32) return _mm256_castsi256_ps(load(data + 32 * half));
    if (kType == Type::F16) return _mm256_cvtph_ps(load_128(data + 16 * half));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(data + 16 * half)), 16));
}

// In assembly, because the compiler regroups a chain of integer sums at the price of spilling its terms.
HM_INLINE void add_16(Ints& sum, Ints term) { asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(term)); }
HM_INLINE void add_32(Ints& sum, Ints term) { asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(term)); }

// One step of unsigned weights times each token's four bytes at x[t]->q + at. `fresh` starts new sums.
template <int Tokens, class Input>
HM_INLINE void multiply_step(Ints low, Ints high, const Input* const (&x)[Tokens], int at, bool fresh,
                             Ints (&sums)[Tokens][2]) {
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        const Ints four = broadcast(x[t]->q + at);
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Ints product = _mm256_maddubs_epi16(half ? high : low, four);
            if (fresh)
                sums[t][half] = product;
            else
                add_16(sums[t][half], product);
        }
    }
}

template <int Tokens>
HM_INLINE void store_sums(const Floats (&sums)[Tokens][2], const TileJob& job, int first) {
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        float* out = job.out + (first + t) * job.out_stride;
        _mm256_storeu_ps(out, sums[t][0]);
        _mm256_storeu_ps(out + 8, sums[t][1]);
    }
}

template <int N>
struct Count {
    static constexpr int value = N;
};

template <int Most, class Run>
HM_INLINE void with_count(int count, int first, const Run& run) {
    if (count == Most) return run(Count<Most>{}, first);
    if constexpr (Most > 1) with_count<Most - 1>(count, first, run);
}

// Calls run(Count<n>, first token) on groups of at most Most tokens, so that their sums can live in registers. The
// last two groups share what is left (4 + 1 becomes 3 + 2), because a lone token wastes the most.
template <int Most, class Run>
HM_INLINE void for_token_groups(int tokens, const Run& run) {
    for (int first = 0, count; first < tokens; first += count) {
        const int left = tokens - first;
        count = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
        with_count<Most>(count, first, run);
    }
}

}  // namespace hm::avx2
