// Blocks of 256 with integer scales: the K-quants. Groups are scaled in integers, minimums are folded in through the
// activations' sums, and floats appear once a block.
#pragma once

#include "isa/simd/layouts_256.h"

namespace hm {
namespace {

constexpr int kSteps = 64;

// A block's scales, ready to multiply with. Layouts that agree in these parameters share the code that uses it.
template <int Groups, bool HasMins>
struct Scales {
    static constexpr int kGroups = Groups;
    Ints of_group[Groups][kParts];
    Ints offsets[Groups / 2][kParts];  // what two groups subtract from each weight, in "paired" order
    Floats d[kParts], dmin[kParts];

    template <class Layout>
    HM_INLINE Scales(Layout, const uint8_t* block) {
        const uint8_t* units = block + kTileRows * Layout::kUnits;
        HM_UNROLL
        for (int part = 0; part < kParts; ++part) {
            d[part] = load_numbers<Layout::kUnitType>(units, part);
            if (HasMins) dmin[part] = load_numbers<Type::F16>(units + kTileRows * sizeof(Half), part);
            HM_UNROLL
            for (int quad = 0; quad < Groups / 4; ++quad) {
                Ints bytes = Layout::scales(block, quad, part);
                HM_UNROLL
                for (int i = 0; i < 4; ++i) of_group[4 * quad + i][part] = as_scale(bytes, i);
                if constexpr (HasMins) bytes = Layout::mins(block, quad, part);
                constexpr int16_t kTimes = HasMins ? 1 : Layout::kCentre;
                offsets[2 * quad][part] = as_pairs((Shorts(Words(bytes) << 8) >> 8) * kTimes);
                offsets[2 * quad + 1][part] = as_pairs((Shorts(bytes) >> 8) * kTimes);
            }
        }
    }

    // Finishes one token's dot products with one part's rows, and adds them to `out`.
    HM_INLINE void add(Ints scaled, const Input256& x, int part, float* out) const {
        Ints offset{};
        HM_UNROLL
        for (int pair = 0; pair < Groups / 2; ++pair)
            offset = add_pairs(offset, offsets[pair][part], (Groups == 8 ? x.sums32 : x.sums16) + 2 * pair);
        const Floats dot = HasMins ? fma(to_floats(scaled), d[part], -(to_floats(offset) * dmin[part]))
                                   : to_floats(scaled - offset) * d[part];
        store(out + part * kLanes, fma(dot, all(x.scale), load<Floats>(out + part * kLanes)));
    }
};

// Reads a block whose weights have been taken apart once, in L1, for many tokens.
template <int StepsPerSum>
struct Unpacked {
    static constexpr int kSpanSteps = 8, kStepsPerSum = StepsPerSum;

    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int part) {
        return load_step(block, kSpanSteps * span + step, part);
    }
};

// Adds block number `index` of the tile, times Tokens tokens from `first` on, to the job's output.
template <int Tokens, class Reader, class Scales>
HM_INLINE void add_block(const uint8_t* block, const Scales& scales, int index, const TileJob& job, int first) {
    constexpr int kSpans = kSteps / Reader::kSpanSteps, kSum = Reader::kStepsPerSum;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Input256*>(job.inputs[first + t])[index].q;

    Ints totals[Tokens][kParts] = {};
    // A loop, because the unrolled whole would overflow the core's cache of decoded instructions.
    HM_LOOP
    for (int span = 0; span < kSpans; ++span) {
        HM_UNROLL
        for (int start = 0; start < Reader::kSpanSteps; start += kSum) {
            const auto weights = [&](int step, int part)
                                     HM_LAMBDA { return Reader::weights(block, span, start + step, part); };
            const Ints* scale = scales.of_group[span * (Scales::kGroups / kSpans) + start * Scales::kGroups / kSteps];
            add_steps<kSum>(
                weights, x, 4 * (span * Reader::kSpanSteps + start), [&](int part) HM_LAMBDA { return scale[part]; },
                totals);
            end_group(totals);
        }
    }
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        HM_UNROLL
        for (int part = 0; part < kParts; ++part)
            scales.add(totals[t][part], *reinterpret_cast<const Input256*>(x[t]), part,
                       job.out + (first + t) * job.out_stride);
    }
}

template <class Layout>
using ScalesOf = Scales<Layout::kGroups, Layout::kCentre == 0>;

template <int Tokens, class Layout>
__attribute__((noinline)) void add_packed(const TileJob& job) {
    for (int index = 0; index < job.cols / 256; ++index) {
        const uint8_t* block = job.tile + index * Layout::kBytes;
        prefetch(job.next + index * Layout::kBytes, Layout::kBytes);
        add_block<Tokens, Layout>(block, ScalesOf<Layout>(Layout{}, block), index, job, 0);
    }
}

// How many tokens are multiplied by an unpacked block. An instruction set may bring its own.
struct ByLanes {
    static constexpr int kTokens = kGroupTokens, kPeakProducts = sizeof(Ints);

    // Its fastest instruction, for the ceiling.
    static HM_INLINE Ints peak(Ints sum, Ints& weights) { return mac_vectors(sum, opaque(weights), weights); }

    static HM_INLINE void arrange(Ints (&)[kSteps][kParts]) {}

    template <int Tokens, int StepsPerSum, class Scales>
    static __attribute__((noinline)) void add(const Ints (&weights)[kSteps][kParts], const Scales& scales, int index,
                                              const TileJob& job, int first) {
        add_block<Tokens, Unpacked<StepsPerSum>>(reinterpret_cast<const uint8_t*>(weights), scales, index, job, first);
    }
};

constexpr int kPackedTokens = 2;  // with more, unpacking once is worth a trip through L1

template <Type kType, class Many>
void multiply_256(const TileJob& job) {
    using Layout = Layout256<kType>;
    for (int t = 0; t < job.tokens; ++t) store(job.out + t * job.out_stride, VectorOf<float, 64>::Type{});
    if (job.tokens <= kPackedTokens)
        return with_count<kPackedTokens>(job.tokens, 0, [&](auto count, int) { add_packed<count.value, Layout>(job); });

    // The next tile's block is fetched a part with each group of tokens: all at once would stall the core.
    const int bytes_per_token = (Layout::kBytes + job.tokens - 1) / job.tokens;
    for (int index = 0; index < job.cols / 256; ++index) {
        const uint8_t *block = job.tile + index * Layout::kBytes, *next = job.next + index * Layout::kBytes;
        alignas(64) Ints weights[kSteps][kParts];
        HM_LOOP
        for (int span = 0; span < kSteps / Layout::kSpanSteps; ++span) {
            HM_UNROLL
            for (int step = 0; step < Layout::kSpanSteps; ++step) {
                HM_UNROLL
                for (int part = 0; part < kParts; ++part)
                    weights[span * Layout::kSpanSteps + step][part] = Layout::weights(block, span, step, part);
            }
        }
        Many::arrange(weights);
        const ScalesOf<Layout> scales(Layout{}, block);
        int fetched = 0;
        for_token_groups<Many::kTokens>(job.tokens, [&](auto count, int first) {
            HM_LOOP
            for (; fetched < (first + count.value) * bytes_per_token; fetched += kStepBytes) prefetch(next + fetched);
            Many::template add<count.value, Layout::kStepsPerSum>(weights, scales, index, job, first);
        });
    }
}

}  // namespace
}  // namespace hm
