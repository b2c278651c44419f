// Blocks of 32 weights of 4 or 5 bits under a float scale: numbers first, then any fifth bits, then the nibbles.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kGroupTokens = 4;

template <Type kType>
struct Layout {
    static constexpr bool kHasMin = kType == Type::Q4_1 || kType == Type::Q5_1;
    static constexpr bool kHasFifth = kType == Type::Q5_0 || kType == Type::Q5_1;
    static constexpr Type kScale = kType == Type::I4_32        ? Type::F32
                                   : kType == Type::I4_32_BF16 ? Type::BF16
                                                               : Type::F16;
    static constexpr int kNumberBytes = kTileRows * (kHasMin || kScale == Type::F32 ? 4 : 2);
    static constexpr int kBytes = kNumberBytes + (4 + kHasFifth) * kStepBytes, kStepsPerSum = kHasFifth ? 4 : 8;

    static HM_INLINE Ints weights(const uint8_t* block, int step, int half) {
        const Ints low = nibbles(load_step(block + kNumberBytes, kHasFifth + step % 4, half), step / 4);
        if (!kHasFifth) return low;
        // Copy the byte that holds these four weights' bits across its lane, and let each weight test its own.
        const Ints lanes =
            _mm256_setr_epi32(0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c);
        const Ints bits =
            _mm256_shuffle_epi8(load_step(block + kNumberBytes, 0, half), lanes | _mm256_set1_epi8(step / 2));
        const Ints own = _mm256_set1_epi32(0x08040201u << (step % 2 * 4));
        return low | mask_bytes(_mm256_cmpeq_epi8(bits & own, own), 16);
    }
};

template <class Layout, int Tokens>
void rows(const TileJob& job, int first) {
    const Input32* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Input32*>(job.inputs[first + t]);
    Floats totals[Tokens][2] = {};
    for (size_t at = 0, end = size_t{Layout::kBytes} * (job.cols / 32); at < end; at += Layout::kBytes) {
        const uint8_t* block = job.tile + at;
        Ints narrow[Tokens][2] = {}, wide[Tokens][2] = {};
        HM_UNROLL
        for (int step = 0; step < 8; ++step) {
            if (step * kStepBytes < Layout::kBytes) prefetch(job.next + at + step * kStepBytes);
            multiply_step(Layout::weights(block, step, 0), Layout::weights(block, step, 1), x, 4 * step,
                          step % Layout::kStepsPerSum == 0, narrow);
            if ((step + 1) % Layout::kStepsPerSum) continue;
            HM_UNROLL
            for (int i = 0; i < 2 * Tokens; ++i)
                wide[i / 2][i % 2] =
                    _mm256_add_epi32(wide[i / 2][i % 2], _mm256_madd_epi16(narrow[i / 2][i % 2], _mm256_set1_epi16(1)));
        }
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Floats d = load_numbers<Layout::kScale>(block, half);
            const Floats min = Layout::kHasMin ? load_numbers<Type::F16>(block + kTileRows * sizeof(Half), half)
                                               : d * (Layout::kHasFifth ? -16.f : -8.f);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const Floats dot = _mm256_fmadd_ps(_mm256_cvtepi32_ps(wide[t][half]), d, min * x[t]->sum);
                totals[t][half] = _mm256_fmadd_ps(dot, _mm256_set1_ps(x[t]->scale), totals[t][half]);
            }
        }
        HM_UNROLL
        for (auto& input : x) ++input;
    }
    store_sums(totals, job, first);
}

}  // namespace

template <Type kType>
void multiply_32(const TileJob& job) {
    for_token_groups<kGroupTokens>(job.tokens,
                                   [&](auto count, int first) { rows<Layout<kType>, count.value>(job, first); });
}

template void multiply_32<Type::Q4_0>(const TileJob&);
template void multiply_32<Type::Q4_1>(const TileJob&);
template void multiply_32<Type::Q5_0>(const TileJob&);
template void multiply_32<Type::Q5_1>(const TileJob&);
template void multiply_32<Type::I4_32>(const TileJob&);
template void multiply_32<Type::I4_32_BF16>(const TileJob&);

}  // namespace hm::avx2
