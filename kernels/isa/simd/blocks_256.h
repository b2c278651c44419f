// Blocks of 256 with integer scales: the K-quants and the codebook types. Groups are scaled in integers, minimums are
// folded in through the activations' sums, and floats appear once a block.
#pragma once

#include "isa/simd/codewords.h"
#include "isa/simd/encode.h"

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

    // Finishes one token's dot products with one part's rows, and adds them to `out`. The first block sets it.
    HM_INLINE void add(Ints scaled, const Input256& x, int part, bool is_first, float* out) const {
        Ints offset{};
        HM_UNROLL
        for (int pair = 0; pair < (Wraps ? 0 : Groups / 2); ++pair)
            offset = add_pairs(offset, offsets[pair][part], (Groups == 8 ? x.sums32 : x.sums16) + 2 * pair);
        const Floats dot = HasMins ? fma(to_floats(scaled), d[part], -(to_floats(offset) * dmin[part]))
                                   : to_floats(scaled - offset) * d[part];
        store(out + part * kLanes, fma(dot, all(x.scale), is_first ? Floats{} : load<Floats>(out + part * kLanes)));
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
// weights at byte `at`. So many bytes from `ahead` on are prefetched for each tile, evenly among the steps: all at once
// would stall the core.
template <int Tokens, class Reader, int PrefetchBytes = 0, int Count, class Scales>
HM_INLINE void add_block(const Tiles<Count> tiles, size_t at, const Scales* scales, int index, int first,
                         const uint8_t* ahead = nullptr, size_t ahead_apart = 0) {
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
                if (part % kParts == 0 && line < (start + step + 1) * kSpanLines / Reader::kSpanSteps)
                    prefetch(ahead + part / kParts * ahead_apart + span * (PrefetchBytes / kSpans) + line * kStepBytes);
                return Reader::weights(tiles.of(part) + at, span, start + step, part % kParts);
            };
            const int group = span * (Scales::kGroups / kSpans) + start * Scales::kGroups / kSteps;
            const auto scale = [&](int part) HM_LAMBDA { return scales[part / kParts].of_group[group][part % kParts]; };
            const size_t step = span * Reader::kSpanSteps + start;
            add_steps<kSum, Scales::kWraps>(weights, x, 4 * step, sizeof(Input256) + step, scale, totals);
            if ((start + kSum) % 4 == 0) end_group(totals);
        }
    }
    HM_UNROLL
    for (int i = 0; i < Tokens * kAllParts; ++i) {
        const int t = i / kAllParts, part = i % kAllParts;
        const Input256& input = *reinterpret_cast<const Input256*>(x[t]);
        scales[part / kParts].add(totals[t][part], input, part % kParts, index == 0, tiles.out_of(first + t, part));
    }
}

template <class Layout>
using ScalesOf = Scales<Layout::kGroups, Layout::kCentre == 0, Layout::kWraps>;

template <int Tokens, class Layout, int Count>
__attribute__((noinline)) void multiply_packed(const Tiles<Count>& given, int first) {
    constexpr int kBytes = Layout::kBytes;
    constexpr bool kAreStreams = Count == kStreams;  // which the core's own prefetcher follows
    constexpr bool kSpreads = !kAreStreams && (kSpreadsPrefetches || Tokens > 2);
    constexpr int kSpreadBytes = kSpreads ? kBytes : 0;
    // How many blocks ahead to prefetch. One is best where the arithmetic is light.
    constexpr int kDistance = kSpreadsPrefetches || (Tokens <= 2 && !Layout::kHasCodebook) ? 1 : 4;
    const Tiles<Count> tiles = given;
    for (int index = 0, blocks = tiles.cols / 256; index < blocks; ++index) {
        const size_t at = size_t{1} * index * kBytes;
        const int later = index + (blocks < kDistance ? blocks : kDistance);
        const uint8_t* ahead = later < blocks ? tiles.first + later * kBytes : tiles.next + (later - blocks) * kBytes;
        for (int tile = 0; !kAreStreams && !kSpreads && tile < Count; ++tile)
            prefetch(ahead + tile * tiles.bytes_apart, kBytes);
        ScalesOf<Layout> scales[Count];
        HM_UNROLL
        for (int tile = 0; tile < Count; ++tile) scales[tile].template read<Layout>(tiles.of(tile * kParts) + at);
        if constexpr (Layout::kHasCodebook) {
            StagedCodewords<Layout> staged[Count];
            for (int tile = 0; tile < Count; ++tile) staged[tile].read(tiles.of(tile * kParts) + at);
            add_block<Tokens, StagedCodewords<Layout>, kSpreadBytes>(tiles.reading(staged), 0, scales, index, first,
                                                                     ahead, tiles.bytes_apart);
        } else {
            add_block<Tokens, Layout, kSpreadBytes>(tiles, at, scales, index, first, ahead, tiles.bytes_apart);
        }
    }
}

constexpr int kGroupPrefetch = 16 * kStepBytes;

// How many tokens are multiplied by an unpacked block. An instruction set may bring its own.
struct ByLanes {
    static constexpr int kTokens = kGroupTokens, kPeakProducts = sizeof(Ints);

    // Its fastest instruction, for the ceiling.
    static HM_INLINE Ints peak(Ints sum, Ints& weights) { return mac_vectors(sum, opaque(weights), weights); }

    static HM_INLINE void arrange(Ints (&)[kSteps][kParts]) {}

    // `unpacked` are tiles of just one block, which was number `index`. Each prefetches kGroupPrefetch bytes.
    template <int Tokens, int StepsPerSum, int Count, class Scales>
    static __attribute__((noinline)) void add(const Tiles<Count>& unpacked, const Scales* scales, int index, int first,
                                              const uint8_t* ahead, size_t ahead_apart) {
        add_block<Tokens, Unpacked<StepsPerSum>, kGroupPrefetch>(unpacked, 0, scales, index, first, ahead, ahead_apart);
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

// Adds block number `index` of the tiles, for all of so many tokens. Meanwhile it prefetches their blocks at `next`.
template <class Layout, class Many, int Count>
void add_unpacked(const Tiles<Count>& tiles, int tokens, int index, const uint8_t* next) {
    alignas(64) Ints weights[Count][kSteps][kParts];
    ScalesOf<Layout> scales[Count];
    for (int tile = 0; tile < Count; ++tile) {
        const uint8_t* block = tiles.of(tile * kParts) + index * Layout::kBytes;
        if constexpr (Layout::kHasCodebook) {
            StagedCodewords<Layout> staged;
            staged.read(block);
            unpack<StagedCodewords<Layout>>(reinterpret_cast<const uint8_t*>(&staged), weights[tile]);
        } else {
            unpack<Layout>(block, weights[tile]);
        }
        Many::arrange(weights[tile]);
        scales[tile].template read<Layout>(block);
    }
    const Tiles<Count> unpacked = tiles.reading(weights);
    // The next blocks are fetched a part with each group of tokens. With few groups, the rest goes now.
    const int groups = (tokens + Many::kTokens - 1) / Many::kTokens;
    for (int tile = 0, spread = groups * kGroupPrefetch; tile < Count; ++tile)
        prefetch(next + tile * tiles.bytes_apart + spread, Layout::kBytes - spread);
    const uint8_t* last = next + (Layout::kBytes > kGroupPrefetch ? Layout::kBytes - kGroupPrefetch : 0);
    for_token_groups<Many::kTokens>(tokens, [&](auto count, int first) HM_LAMBDA {
        Many::template add<count.value, Layout::kStepsPerSum>(unpacked, scales, index, first, next, tiles.bytes_apart);
        next = next + kGroupPrefetch < last ? next + kGroupPrefetch : last;
    });
}

template <Type kType, class Many>
void multiply_256(const TileJob& job) {
    using Layout = Layout256<kType>;
    constexpr int kPackedGroup = Layout::kPackedTokens < kGroupTokens ? Layout::kPackedTokens : kGroupTokens;
    const int blocks = job.cols / 256;
    const auto packed = [](auto count, const auto& tiles, int first) {
        multiply_packed<count.value, Layout>(tiles, first);
    };
    // With AVX-512, one tile and our prefetches are faster than streams.
    constexpr bool kStreamsPay = Layout::kIsInOrder && kParts > 1;
    if (job.tokens <= 2) return cover<2, 1, kStreamsPay>(job, packed);
    if (job.tokens <= Layout::kPackedTokens) return cover<kPackedGroup, kPanelTiles, false>(job, packed);
    const auto add = [&](const auto& tiles, int index, const uint8_t* after_last) {
        const uint8_t* next = index + 1 < blocks ? tiles.first + (index + 1) * Layout::kBytes : after_last;
        add_unpacked<Layout, Many>(tiles, job.tokens, index, next);
    };
    // Activations that crowd L2 are read once for all the tiles. Otherwise memory is better read in order.
    constexpr size_t kCrowdingBytes = 128 << 10;
    if (job.tokens * blocks * sizeof(BlockInput) > kCrowdingBytes) {
        for (int index = 0; index < blocks; ++index)
            for_each_panel<kPanelTiles>(
                job, 0, [&](const auto& tiles) { add(tiles, index, job.next + (tiles.first - job.tile)); });
    } else {
        for_each_panel<kPanelTiles>(job, 0, [&](const auto& tiles) {
            for (int index = 0; index < blocks; ++index) add(tiles, index, tiles.next);
        });
    }
}

template <class Layout>
constexpr bool is_transposed() {
    if constexpr (Layout::kHasCodebook) return StagedCodewords<Layout>::kIsTransposed;
    return false;
}

template <Type kType, class Many>
constexpr Matmul kMatmul256{&kEncoder256<is_transposed<Layout256<kType>>()>, multiply_256<kType, Many>};

template <class Many>
constexpr void set_codebook_matmuls(Isa& isa) {
    isa.matmuls[static_cast<int>(Type::IQ1_S)] = kMatmul256<Type::IQ1_S, Many>;
    isa.matmuls[static_cast<int>(Type::IQ1_M)] = kMatmul256<Type::IQ1_M, Many>;
    isa.matmuls[static_cast<int>(Type::IQ2_XXS)] = kMatmul256<Type::IQ2_XXS, Many>;
    isa.matmuls[static_cast<int>(Type::IQ2_XS)] = kMatmul256<Type::IQ2_XS, Many>;
    isa.matmuls[static_cast<int>(Type::IQ2_S)] = kMatmul256<Type::IQ2_S, Many>;
    isa.matmuls[static_cast<int>(Type::IQ3_XXS)] = kMatmul256<Type::IQ3_XXS, Many>;
    isa.matmuls[static_cast<int>(Type::IQ3_S)] = kMatmul256<Type::IQ3_S, Many>;
}

}  // namespace
}  // namespace hm
