// Weights that are signed bytes, or look one up: W8A8, Q8_0 and the IQ4 types. maddubs would saturate, and the usual
// sign trick is wrong for -128, which static W8A8 produces. So weights are widened to 16 bits: exact for every value,
// at the same two multiplies for 32 products.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kGroupTokens = 4;

// Adds 16 rows x 32 weights, times each token's activations at x[t] + offset bytes, to the sums.
template <bool kLookUp, int Tokens>
HM_INLINE void add_run(const uint8_t* weights, const uint8_t* next, const void* const* x, size_t offset,
                       Ints (&sums)[Tokens][2]) {
    const auto bytes = [&](int step, int half) {
        if (!kLookUp) return load_step(weights, step, half);
        const Ints table = _mm256_broadcastsi128_si256(load_128(kIq4Values));
        return _mm256_shuffle_epi8(table, nibbles(load_step(weights, step % 4, half), step / 4));
    };
    HM_UNROLL
    for (int step = 0; step < 8; ++step) {
        if (!kLookUp || step < 4) prefetch(next + step * kStepBytes);
        const Ints low = bytes(step, 0), high = bytes(step, 1);
        HM_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
            const Ints wide[2] = {odd ? odd_signed_bytes(low) : even_signed_bytes(low),
                                  odd ? odd_signed_bytes(high) : even_signed_bytes(high)};
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const Ints two = broadcast(static_cast<const uint8_t*>(x[t]) + offset + 8 * step + 4 * odd);
                add_32(sums[t][0], _mm256_madd_epi16(wide[0], two));
                add_32(sums[t][1], _mm256_madd_epi16(wide[1], two));
            }
        }
    }
}

template <int Tokens>
void rows_w8a8(const TileJob& job, int first) {
    const auto* header = reinterpret_cast<const TileHeaderI8*>(job.tile);
    const void* const* x = job.inputs + first;
    Ints sums[Tokens][2];
    HM_UNROLL
    for (auto& sum : sums) sum[0] = load(header->bias), sum[1] = load(header->bias + 8);
    for (int col = 0; col < job.cols; col += 32) {
        const size_t at = sizeof(TileHeaderI8) + size_t{kTileRows} * col;
        add_run<false>(job.tile + at, job.next + at, x, sizeof(InputRow) + sizeof(int16_t) * col, sums);
    }
    Floats totals[Tokens][2];
    HM_UNROLL
    for (int i = 0; i < 2 * Tokens; ++i)
        totals[i / 2][i % 2] = _mm256_cvtepi32_ps(sums[i / 2][i % 2]) * _mm256_loadu_ps(header->scale + 8 * (i % 2)) *
                               static_cast<const InputRow*>(x[i / 2])->scale;
    store_sums(totals, job, first);
}

// The integer scale of one of an IQ4_XS block's eight runs.
HM_INLINE Floats run_scale(const uint8_t* block, int run, int half) {
    const Ints high = _mm256_srli_epi32(_mm256_cvtepu16_epi32(load_128(block + 32 + 16 * half)), 2 * run);
    const Ints low = _mm256_srli_epi32(load_step(block, 1, half), 4 * run);
    return _mm256_cvtepi32_ps((low & _mm256_set1_epi32(15)) | _mm256_slli_epi32(high & _mm256_set1_epi32(3), 4)) - 32;
}

template <Type kType, int Tokens>
void rows(const TileJob& job, int first) {
    constexpr bool kLookUp = kType != Type::Q8_0;
    constexpr size_t kRuns = kType == Type::IQ4_XS ? 8 : 1, kRunBytes = kTileRows * (kLookUp ? 16 : 32);
    constexpr size_t kScaleBytes = kTileRows * (kRuns > 1 ? offsetof(BlockIQ4_XS, q) : sizeof(Half));
    const void* const* x = job.inputs + first;
    Floats totals[Tokens][2] = {};
    for (size_t run = 0, runs = job.cols / 32; run < runs; ++run) {
        const size_t block = run / kRuns * (kScaleBytes + kRuns * kRunBytes),
                     at = block + kScaleBytes + run % kRuns * kRunBytes;
        Ints sums[Tokens][2] = {};
        prefetch(job.next + block);
        add_run<kLookUp>(job.tile + at, job.next + at, x, run * sizeof(Input32Wide), sums);
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            Floats d = load_numbers<Type::F16>(job.tile + block, half);
            if (kRuns > 1) d *= run_scale(job.tile + block, run % kRuns, half);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t)
                totals[t][half] =
                    _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[t][half]),
                                    d * static_cast<const Input32Wide*>(x[t])[run].scale, totals[t][half]);
        }
    }
    store_sums(totals, job, first);
}

}  // namespace

void multiply_w8a8(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows_w8a8<count.value>(job, first); });
}

template <Type kType>
void multiply_bytes(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows<kType, count.value>(job, first); });
}

template void multiply_bytes<Type::Q8_0>(const TileJob&);
template void multiply_bytes<Type::IQ4_NL>(const TileJob&);
template void multiply_bytes<Type::IQ4_XS>(const TileJob&);

}  // namespace hm::avx2
