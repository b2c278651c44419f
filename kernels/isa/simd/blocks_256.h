// Blocks of 256 with integer scales: the K-quants and the codebook types. Groups are scaled in integers, minimums are
// folded in through the activations' sums, and floats appear once a block.
#pragma once

#include "isa/simd/layouts_codebooks.h"

namespace hm {
namespace {

constexpr int kSteps = 64;

// A block's scales, ready to multiply with. Layouts that agree in these parameters share the code that uses it.
template <int Groups, bool HasMins, bool Wraps>
struct Scales {
    static constexpr int kGroups = Groups;
    static constexpr bool kWraps = Wraps;
    Ints of_group[Groups][kParts];
    Ints offsets[Groups / 2][kParts];  // what two groups subtract from each weight, in "paired" order
    Floats d[kParts], dmin[kParts];

    template <class Layout>
    HM_INLINE void read(const uint8_t* block) {
        HM_UNROLL
        for (int part = 0; part < kParts; ++part) {
            d[part] = Layout::unit(block, part);
            if constexpr (HasMins) dmin[part] = Layout::min_unit(block, part);
            HM_UNROLL
            for (int quad = 0; quad < Groups / 4; ++quad) {
                Ints bytes = Layout::scales(block, quad, part);
                HM_UNROLL
                for (int i = 0; i < 4; ++i) of_group[4 * quad + i][part] = as_scale(bytes, i);
                if (Wraps) continue;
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
        for (int pair = 0; pair < (Wraps ? 0 : Groups / 2); ++pair)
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

template <int Count>
HM_INLINE const BlockInput* input_of(const Tiles<Count>& tiles, int token, int index) {
    return static_cast<const BlockInput*>(tiles.inputs[token]) + index;
}

// Adds block number `index` of the tiles, times Tokens tokens from `first` on, to their output. `Reader` finds its
// weights at byte `at`. So many bytes from `ahead` on are prefetched, evenly among the steps.
template <int Tokens, class Reader, int PrefetchBytes = 0, int Count, class Scales>
HM_INLINE void add_block(const Tiles<Count> tiles, size_t at, const Scales* scales, int index, int first,
                         const uint8_t* ahead = nullptr) {
    constexpr int kSpans = kSteps / Reader::kSpanSteps, kSum = Reader::kStepsPerSum, kAllParts = Count * kParts;
    constexpr int kSpanLines = (PrefetchBytes / kSpans + kStepBytes - 1) / kStepBytes;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = input_of(tiles, first + t, index)->q;

    Ints totals[Tokens][kAllParts];
    clear(totals);
    // A loop, because the unrolled whole would overflow the core's cache of decoded instructions.
    HM_LOOP
    for (int span = 0; span < kSpans; ++span) {
        HM_UNROLL
        for (int start = 0; start < Reader::kSpanSteps; start += kSum) {
            const auto weights = [&](int step, int part) HM_LAMBDA {
                const int line = (start + step) * kSpanLines / Reader::kSpanSteps;
                if (part == 0 && line < (start + step + 1) * kSpanLines / Reader::kSpanSteps)
                    prefetch(ahead + span * (PrefetchBytes / kSpans) + line * kStepBytes);
                return Reader::weights(tiles.of(part) + at, span, start + step, part % kParts);
            };
            const int group = span * (Scales::kGroups / kSpans) + start * Scales::kGroups / kSteps;
            const auto scale = [&](int part) HM_LAMBDA { return scales[part / kParts].of_group[group][part % kParts]; };
            add_steps<kSum, Scales::kWraps>(weights, x, 4 * (span * Reader::kSpanSteps + start), scale, totals);
            if ((start + kSum) % 4 == 0) end_group(totals);
        }
    }
    HM_UNROLL
    for (int i = 0; i < Tokens * kAllParts; ++i) {
        const int t = i / kAllParts, part = i % kAllParts;
        const Input256& input = *reinterpret_cast<const Input256*>(x[t]);
        scales[part / kParts].add(totals[t][part], input, part % kParts, tiles.out_of(first + t, part));
    }
}

template <class Layout>
using ScalesOf = Scales<Layout::kGroups, Layout::kCentre == 0, Layout::kWraps>;

template <int Tokens, class Layout, int Count>
__attribute__((noinline)) void multiply_packed(const Tiles<Count>& given, int first) {
    constexpr int kBytes = Layout::kBytes, kSpreadBytes = Count == 1 && kSpreadsPrefetches ? kBytes : 0;
    const Tiles<Count> tiles = given;
    for (int index = 0, blocks = tiles.cols / 256; index < blocks; ++index) {
        const size_t at = size_t{1} * index * kBytes;
        if (Count == 1 && !kSpreadsPrefetches) prefetch(tiles.next + at, kBytes);
        ScalesOf<Layout> scales[Count];
        HM_UNROLL
        for (int tile = 0; tile < Count; ++tile) scales[tile].template read<Layout>(tiles.of(tile * kParts) + at);
        const uint8_t* next_block = index + 1 < blocks ? tiles.first + at + kBytes : tiles.next;
        if constexpr (Layout::kHasCodebook) {
            const StagedCodewords<Layout> staged(tiles.first + at);
            add_block<Tokens, StagedCodewords<Layout>, kSpreadBytes>(tiles.reading(&staged), 0, scales, index, first,
                                                                     next_block);
        } else {
            add_block<Tokens, Layout, kSpreadBytes>(tiles, at, scales, index, first, next_block);
        }
    }
}

// How many tokens are multiplied by an unpacked block. An instruction set may bring its own.
struct ByLanes {
    static constexpr int kTokens = kGroupTokens, kPeakProducts = sizeof(Ints);

    // Its fastest instruction, for the ceiling.
    static HM_INLINE Ints peak(Ints sum, Ints& weights) { return mac_vectors(sum, opaque(weights), weights); }

    static HM_INLINE void arrange(Ints (&)[kSteps][kParts]) {}

    // `unpacked` is a tile of just one block, which was number `index`.
    template <int Tokens, int StepsPerSum, class Scales>
    static __attribute__((noinline)) void add(const Tiles<1>& unpacked, const Scales& scales, int index, int first) {
        add_block<Tokens, Unpacked<StepsPerSum>>(unpacked, 0, &scales, index, first);
    }
};

template <class Reader>
HM_INLINE void unpack(const uint8_t* block, Ints (&weights)[kSteps][kParts]) {
    HM_LOOP
    for (int span = 0; span < kSteps / Reader::kSpanSteps; ++span) {
        HM_UNROLL
        for (int i = 0; i < Reader::kSpanSteps * kParts; ++i)
            weights[span * Reader::kSpanSteps + i / kParts][i % kParts] =
                Reader::weights(block, span, i / kParts, i % kParts);
    }
}

// It goes through all the tiles' first blocks, then all their second ones, and so on.
template <class Layout, class Many>
void multiply_unpacked(const TileJob job) {
    constexpr int kBytes = Layout::kBytes;
    // The next block is fetched a part with each group of tokens: all at once would stall the core.
    const int bytes_per_token = (kBytes + job.tokens - 1) / job.tokens;
    for (int index = 0, blocks = job.cols / 256; index < blocks; ++index)
        for (int tile = 0; tile < job.tiles; ++tile) {
            const uint8_t* block = job.tile + tile * job.tile_bytes + index * kBytes;
            const uint8_t* next = index + 1 < blocks ? block + kBytes : job.next + tile * job.tile_bytes;
            alignas(64) Ints weights[kSteps][kParts];
            if constexpr (Layout::kHasCodebook) {
                const StagedCodewords<Layout> staged(block);
                unpack<StagedCodewords<Layout>>(reinterpret_cast<const uint8_t*>(&staged), weights);
            } else {
                unpack<Layout>(block, weights);
            }
            Many::arrange(weights);
            ScalesOf<Layout> scales;
            scales.template read<Layout>(block);
            const auto* bytes = reinterpret_cast<const uint8_t*>(weights);
            const Tiles<1> unpacked{bytes, nullptr, 0, 256, job.inputs, job.out + tile * kTileRows, job.out_stride, 0};
            int fetched = 0;
            for_token_groups<Many::kTokens>(job.tokens, [&](auto count, int first) HM_LAMBDA {
                HM_LOOP
                for (; fetched < (first + count.value) * bytes_per_token; fetched += kStepBytes)
                    prefetch(next + fetched);
                Many::template add<count.value, Layout::kStepsPerSum>(unpacked, scales, index, first);
            });
        }
}

template <Type kType, class Many>
void multiply_256(const TileJob& job) {
    using Layout = Layout256<kType>;
    constexpr int kPackedGroup = Layout::kPackedTokens < kGroupTokens ? Layout::kPackedTokens : kGroupTokens;
    for (int t = 0; t < job.tokens; ++t)
        __builtin_memset(job.out + t * job.out_stride, 0, job.tiles * kTileRows * sizeof(float));
    if (job.tokens <= Layout::kPackedTokens)
        return cover<kPackedGroup, Layout::kIsInOrder>(
            job, [](auto count, const auto& tiles, int first) { multiply_packed<count.value, Layout>(tiles, first); });
    // Activations that crowd L2 are read once for all the tiles. Otherwise memory is better read in order.
    constexpr size_t kCrowdingBytes = 128 << 10;
    if (job.tokens * (job.cols / 256) * sizeof(BlockInput) > kCrowdingBytes)
        return multiply_unpacked<Layout, Many>(job);
    for_each_tile(job, 0, [&](const Tiles<1>& tile) {
        multiply_unpacked<Layout, Many>(
            {tile.first, tile.next, job.cols, job.inputs, job.tokens, tile.out, job.out_stride});
    });
}

}  // namespace
}  // namespace hm
