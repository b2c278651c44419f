// NEON with i8mm, as on the Kunpeng 920 7270Z. smmla multiplies two tokens by two rows, eight deep: twice what sdot
// does. It pays only where weights are rearranged once for many tokens, so it serves the K-quants' prefill.
#include "isa/neon.h"
// After the primitives.
#include "isa/simd/table.h"

namespace hm {
namespace {

struct ByPairs {
    static constexpr int kTokens = 4, kPeakProducts = 32;

    static HM_INLINE Ints smmla(Ints sum, Ints x, Ints weights) {
        return vmmlaq_s32(sum, int8x16_t(x), int8x16_t(weights));
    }
    static HM_INLINE Ints peak(Ints sum, Ints& weights) { return smmla(sum, opaque(weights), weights); }

    static HM_INLINE Ints lows(Ints a, Ints b) { return __builtin_shuffle(a, b, Ints{0, 1, 4, 5}); }
    static HM_INLINE Ints highs(Ints a, Ints b) { return __builtin_shuffle(a, b, Ints{2, 3, 6, 7}); }

    // Two steps of four rows become eight weights of rows 0 and 1, and eight of rows 2 and 3.
    static HM_INLINE void arrange(Ints (&weights)[kSteps][kParts]) {
        for (int step = 0; step < kSteps; step += 2)
            for (int part = 0; part < kParts; ++part) {
                const Ints early = weights[step][part], late = weights[step + 1][part];
                weights[step][part] = vzip1q_s32(early, late);
                weights[step + 1][part] = vzip2q_s32(early, late);
            }
    }

    template <int Tokens, int StepsPerSum, class Scales>
    static __attribute__((noinline)) void add(const Tiles<1>& unpacked, const Scales* scales, int index, int first,
                                              const uint8_t* ahead, size_t) {
        prefetch(ahead, kGroupPrefetch);
        const auto* weights = reinterpret_cast<const Ints(*)[kParts]>(unpacked.first);
        // Vector 2 p + h holds tokens 2 p and 2 p + 1, each with rows 2 h and 2 h + 1 of a part. An odd token is
        // doubled.
        constexpr int kEven = (Tokens + 1) / 2 * 2;
        const Input256* x[kEven];
        HM_UNROLL
        for (int t = 0; t < kEven; ++t) x[t] = input_of(unpacked, first + t - (t == Tokens), index);
        Ints totals[kEven][kParts] = {};
        HM_LOOP
        for (int start = 0; start < kSteps; start += StepsPerSum) {
            Ints sums[kEven][kParts] = {};
            HM_UNROLL
            for (int step = 0; step < StepsPerSum; step += 2) {
                HM_UNROLL
                for (int i = 0; i < 2 * kParts; ++i) {
                    HM_UNROLL
                    for (int t = 0; t < kEven; t += 2) {
                        const int at = 4 * start + step / 4 * 16;
                        const Ints a = load(x[t]->q + at), b = load(x[t + 1]->q + at);
                        Ints& sum = sums[t + i % 2][i / 2];
                        sum = smmla(sum, step % 4 ? highs(a, b) : lows(a, b), weights[start + step + i % 2][i / 2]);
                    }
                }
            }
            HM_UNROLL
            for (int i = 0; i < kEven * kParts; ++i) {
                const int t = i / kParts, part = i % kParts;
                const auto* rows = reinterpret_cast<const int32_t*>(&scales->of_group[start / StepsPerSum][part]);
                totals[t][part] += sums[t][part] * Ints(vdupq_n_s64(load<int64_t>(rows + t % 2 * 2)));
            }
            end_group(totals);
        }
        HM_UNROLL
        for (int i = 0; i < Tokens * kParts; ++i) {
            const int t = i / kParts, part = i % kParts;
            const Ints early = totals[t / 2 * 2][part], late = totals[t / 2 * 2 + 1][part];
            scales->add(t % 2 ? highs(early, late) : lows(early, late), *x[t], part, index == 0,
                        unpacked.out_of(first + t, part));
        }
    }
};

}  // namespace
}  // namespace hm

const hm::Isa hm::kNeonI8mm = vector_isa<ByPairs>("neon_i8mm");
