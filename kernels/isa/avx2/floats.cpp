// Float weights times float activations. The F16 kernel is also both products of attention.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kGroupTokens = 6;  // 12 sums, 2 weights and 1 activation in 16 registers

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
        const Floats low = load_numbers<kType>(column, 0), high = load_numbers<kType>(column, 1);
        HM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            const Floats value = _mm256_set1_ps(x[t][col]);
            sums[t][0] = _mm256_fmadd_ps(low, value, sums[t][0]);
            sums[t][1] = _mm256_fmadd_ps(high, value, sums[t][1]);
        }
    }
    store_sums(sums, job, first);
}

}  // namespace

template <Type kType>
void multiply_floats(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) { rows<kType, count.value>(job, first); });
}

template void multiply_floats<Type::F32>(const TileJob&);
template void multiply_floats<Type::F16>(const TileJob&);
template void multiply_floats<Type::BF16>(const TileJob&);

}  // namespace hm::avx2
