// Signed 8-bit weights: W8A8 and Q8_0. maddubs would saturate, and the usual sign trick is wrong for -128, which static
// W8A8 produces. So weights are widened to 16 bits: exact for every value, at the same two multiplies for 32 products.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kGroupTokens = 4;

// Adds 16 rows x 32 weights, times each token's activations at x[t] + offset bytes, to the sums.
template <int Tokens>
HM_INLINE void add_32(const uint8_t* weights, const uint8_t* next, const void* const* x, size_t offset,
                      Ints (&sums)[Tokens][2]) {
    HM_UNROLL
    for (int step = 0; step < 8; ++step) {
        prefetch(next + step * kStepBytes);
        HM_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
            const Ints low = load_step(weights, step, 0), high = load_step(weights, step, 1);
            const Ints wide[2] = {odd ? odd_signed_bytes(low) : even_signed_bytes(low),
                                  odd ? odd_signed_bytes(high) : even_signed_bytes(high)};
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const Ints two = broadcast(static_cast<const uint8_t*>(x[t]) + offset + 8 * step + 4 * odd);
                HM_UNROLL
                for (int half = 0; half < 2; ++half) {
                    sums[t][half] = _mm256_add_epi32(sums[t][half], _mm256_madd_epi16(wide[half], two));
                    settle(sums[t][half]);
                }
            }
        }
    }
}

template <int Tokens>
void rows_i8(const TileJob& job, int first) {
    const auto* header = reinterpret_cast<const TileHeaderI8*>(job.tile);
    const void* const* x = job.inputs + first;
    Ints sums[Tokens][2];
    HM_UNROLL
    for (auto& sum : sums) sum[0] = load(header->bias), sum[1] = load(header->bias + 8);
    for (int col = 0; col < job.cols; col += 32) {
        const size_t at = sizeof(TileHeaderI8) + size_t{kTileRows} * col;
        add_32(job.tile + at, job.next + at, x, sizeof(InputRow) + sizeof(int16_t) * col, sums);
    }
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        HM_UNROLL
        for (int half = 0; half < 2; ++half)
            _mm256_storeu_ps(job.out + (first + t) * job.out_stride + 8 * half,
                             _mm256_cvtepi32_ps(sums[t][half]) * _mm256_loadu_ps(header->scale + 8 * half) *
                                 static_cast<const InputRow*>(x[t])->scale);
    }
}

template <int Tokens>
void rows_q8_0(const TileJob& job, int first) {
    constexpr size_t kBytes = kTileRows * sizeof(BlockQ8_0), kScaleBytes = kTileRows * sizeof(Half);
    const void* const* x = job.inputs + first;
    Floats totals[Tokens][2] = {};
    for (int b = 0; b < job.cols / 32; ++b) {
        const uint8_t *block = job.tile + b * kBytes, *next = job.next + b * kBytes;
        Ints sums[Tokens][2] = {};
        prefetch(next);
        add_32(block + kScaleBytes, next + kScaleBytes, x, b * sizeof(Input32), sums);
        HM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            HM_UNROLL
            for (int half = 0; half < 2; ++half) {
                const Floats scale = load_halves(block, half) * static_cast<const Input32*>(x[t])[b].scale;
                totals[t][half] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[t][half]), scale, totals[t][half]);
            }
        }
    }
    store_sums(totals, job, first);
}

}  // namespace

void multiply_i8(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows_i8<count.value>(job, first); });
}

void multiply_q8_0(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows_q8_0<count.value>(job, first); });
}

}  // namespace hm::avx2
