// Float weights times float activations. The F16 kernel is also both products of attention.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kGroupTokens = 6;  // 12 sums, 2 weights and 1 activation in 16 registers

template <Type kType>
HM_INLINE Floats load_column(const uint8_t* column, int half) {
    if (kType == Type::F32) return _mm256_castsi256_ps(load(column + 32 * half));
    if (kType == Type::F16) return load_halves(column, half);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(column + 16 * half)), 16));
}

template <Type kType, int Tokens>
void rows(const TileJob& job, int first) {
    constexpr size_t kColumnBytes = kTileRows * (kType == Type::F32 ? 4 : 2);
    const float* x[Tokens];
    Floats sums[Tokens][2];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        x[t] = static_cast<const float*>(job.inputs[first + t]);
        sums[t][0] = sums[t][1] = _mm256_setzero_ps();
    }
    const uint8_t *column = job.tile, *next = job.next;
    for (size_t col = 0, cols = job.cols; col < cols; ++col, column += kColumnBytes, next += kColumnBytes) {
        prefetch(next);
        const Floats low = load_column<kType>(column, 0), high = load_column<kType>(column, 1);
        HM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            const Floats value = _mm256_set1_ps(x[t][col]);
            sums[t][0] = _mm256_fmadd_ps(low, value, sums[t][0]);
            sums[t][1] = _mm256_fmadd_ps(high, value, sums[t][1]);
        }
    }
    store_sums(sums, job, first);
}

template <Type kType>
void multiply(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows<kType, count.value>(job, first); });
}

}  // namespace

void multiply_f32(const TileJob& job) { multiply<Type::F32>(job); }
void multiply_f16(const TileJob& job) { multiply<Type::F16>(job); }
void multiply_bf16(const TileJob& job) { multiply<Type::BF16>(job); }

}  // namespace hm::avx2
