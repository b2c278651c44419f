// Blocks of 256 with integer scales: the K-quants and the codebook types. Groups are scaled in integers, minimums are
// folded in through the activations' sums, and floats appear once a block.
#pragma once

#include "isa/simd/layouts_codebooks.h"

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
        HM_UNROLL
        for (int part = 0; part < kParts; ++part) {
            d[part] = Layout::unit(block, part);
            if constexpr (HasMins) dmin[part] = Layout::min_unit(block, part);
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

// One block of one of a job's tiles.
struct BlockJob {
    const uint8_t* block;
    const uint8_t* next;  // the block that will have this one's turn in the next round; prefetched, never read
    const void* const* inputs;
    int index;  // of the block within its rows
    float* out;
    int out_stride;

    HM_INLINE const Input256* input(int token) const { return static_cast<const Input256*>(inputs[token]) + index; }
};

// It goes through all the tiles' first blocks, then all their second ones, and so on. So each block of activations
// comes from L2 once for all the tiles, and memory is read as several streams, which is faster than one.
template <class Layout, class Add>
HM_INLINE void for_each_block(const TileJob job, const Add& add) {
    for (int index = 0, blocks = job.cols / 256; index < blocks; ++index)
        for (int tile = 0; tile < job.tiles; ++tile) {
            const uint8_t* block = job.tile + tile * job.tile_bytes + index * Layout::kBytes;
            const uint8_t* next = index + 1 < blocks ? block + Layout::kBytes : job.next + tile * job.tile_bytes;
            add(BlockJob{block, next, job.inputs, index, job.out + tile * kTileRows, job.out_stride});
        }
}

// Adds the block that `Reader` reads at `block`, times Tokens tokens from `first` on, to the job's output.
// It prefetches so many bytes of the job's next block, evenly among its steps.
template <int Tokens, class Reader, int PrefetchBytes = 0, class Scales>
HM_INLINE void add_block(const uint8_t* block, const Scales& scales, const BlockJob job, int first) {
    constexpr int kSpans = kSteps / Reader::kSpanSteps, kSum = Reader::kStepsPerSum;
    constexpr int kSpanLines = (PrefetchBytes / kSpans + kStepBytes - 1) / kStepBytes;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = job.input(first + t)->q;

    Ints totals[Tokens][kParts];
    clear(totals);
    // A loop, because the unrolled whole would overflow the core's cache of decoded instructions.
    HM_LOOP
    for (int span = 0; span < kSpans; ++span) {
        HM_UNROLL
        for (int start = 0; start < Reader::kSpanSteps; start += kSum) {
            const auto weights = [&](int step, int part) HM_LAMBDA {
                const int line = (start + step) * kSpanLines / Reader::kSpanSteps;
                if (part == 0 && line < (start + step + 1) * kSpanLines / Reader::kSpanSteps)
                    prefetch(job.next + span * (PrefetchBytes / kSpans) + line * kStepBytes);
                return Reader::weights(block, span, start + step, part);
            };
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
__attribute__((noinline)) void multiply_packed(const TileJob& tiles) {
    for_each_block<Layout>(tiles, [](const BlockJob& job) HM_LAMBDA {
        if (!kSpreadsPrefetches) prefetch(job.next, Layout::kBytes);
        constexpr int kSpread = kSpreadsPrefetches ? Layout::kBytes : 0;
        add_block<Tokens, Layout, kSpread>(job.block, ScalesOf<Layout>(Layout{}, job.block), job, 0);
    });
}

// How many tokens are multiplied by an unpacked block. An instruction set may bring its own.
struct ByLanes {
    static constexpr int kTokens = kGroupTokens, kPeakProducts = sizeof(Ints);

    // Its fastest instruction, for the ceiling.
    static HM_INLINE Ints peak(Ints sum, Ints& weights) { return mac_vectors(sum, opaque(weights), weights); }

    static HM_INLINE void arrange(Ints (&)[kSteps][kParts]) {}

    template <int Tokens, int StepsPerSum, class Scales>
    static __attribute__((noinline)) void add(const Ints (&weights)[kSteps][kParts], const Scales& scales,
                                              const BlockJob& job, int first) {
        add_block<Tokens, Unpacked<StepsPerSum>>(reinterpret_cast<const uint8_t*>(weights), scales, job, first);
    }
};

template <class Layout>
HM_INLINE void unpack(const uint8_t* block, Ints (&weights)[kSteps][kParts]) {
    if constexpr (Layout::kPackedTokens == 0) {
        unpack_codewords<Layout>(block, weights);
    } else {
        HM_LOOP
        for (int span = 0; span < kSteps / Layout::kSpanSteps; ++span) {
            HM_UNROLL
            for (int step = 0; step < Layout::kSpanSteps; ++step) {
                HM_UNROLL
                for (int part = 0; part < kParts; ++part)
                    weights[span * Layout::kSpanSteps + step][part] = Layout::weights(block, span, step, part);
            }
        }
    }
}

template <class Layout, class Many>
void multiply_unpacked(const TileJob& tiles) {
    // The next block is fetched a part with each group of tokens: all at once would stall the core.
    const int tokens = tiles.tokens, bytes_per_token = (Layout::kBytes + tokens - 1) / tokens;
    for_each_block<Layout>(tiles, [&](const BlockJob& job) HM_LAMBDA {
        alignas(64) Ints weights[kSteps][kParts];
        unpack<Layout>(job.block, weights);
        Many::arrange(weights);
        const ScalesOf<Layout> scales(Layout{}, job.block);
        int fetched = 0;
        for_token_groups<Many::kTokens>(tokens, [&](auto count, int first) HM_LAMBDA {
            HM_LOOP
            for (; fetched < (first + count.value) * bytes_per_token; fetched += kStepBytes)
                prefetch(job.next + fetched);
            Many::template add<count.value, Layout::kStepsPerSum>(weights, scales, job, first);
        });
    });
}

template <Type kType, class Many>
void multiply_256(const TileJob& job) {
    using Layout = Layout256<kType>;
    for (int t = 0; t < job.tokens; ++t)
        for (int tile = 0; tile < job.tiles; ++tile)
            store(job.out + t * job.out_stride + tile * kTileRows, VectorOf<float, 64>::Type{});
    if constexpr (Layout::kPackedTokens > 0)
        if (job.tokens <= Layout::kPackedTokens)
            return with_count<Layout::kPackedTokens>(
                job.tokens, 0, [&](auto count, int) { multiply_packed<count.value, Layout>(job); });
    multiply_unpacked<Layout, Many>(job);
}

}  // namespace
}  // namespace hm
