// Runs of 32 weights: the block types with a float scale for each, and static W8A8, which has one for the whole row.
#pragma once

#include "isa/simd/layouts_32.h"

namespace hm {
namespace {

// How a run is cut, so that no sum overflows. Products of whole bytes would overflow 16 bits at once, so where sums are
// that narrow, those go a nibble at a time.
template <class Layout>
struct Sums {
    static constexpr int kPlanes = kNarrowSums && Layout::kBits == 8 ? 2 : 1;
    static constexpr int kSteps = kNarrowSums && Layout::kBits == 5 ? 4 : Layout::kWeights / 4;
    static constexpr bool kAreSeveral = kPlanes > 1 || 4 * kSteps < Layout::kWeights;
};

// Whether a run's sums can start from InputRun::start, which spares a multiply afterwards.
template <class Layout>
constexpr bool kStartsCentred = !kNarrowSums && Layout::kHasFixedCentre && Layout::kCentre == 128;

// totals += the integer dot products of the run at byte `start` of the tiles. Its centre is still in them, unless it
// HasStarts.
template <class Layout, bool HasStarts = false, int Tokens, class Tiles>
HM_INLINE void add_run(const Tiles& tiles, size_t start, const int8_t* const (&x)[Tokens], size_t at,
                       Ints (&totals)[Tokens][Tiles::kAllParts]) {
    constexpr int kPlanes = Sums<Layout>::kPlanes, kRunSteps = Layout::kWeights / 4, kSum = Sums<Layout>::kSteps;
    HM_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
        HM_UNROLL
        for (int first = 0; first < kRunSteps; first += kSum) {
            const auto weights = [&](int step, int part) HM_LAMBDA {
                if (plane + part == 0 && (first + step) * kStepBytes < Layout::kRunBytes)
                    tiles.prefetch_next(start + (first + step) * kStepBytes);
                const Ints whole = Layout::weights(tiles.of(part) + start, first + step, part % kParts);
                return kPlanes == 2 ? nibbles(whole, plane) : whole;
            };
            const auto worth = [&](int) HM_LAMBDA { return as_scale(Ints{} + (1 << 4 * plane), 0); };
            const size_t start_at = at + offsetof(InputRun<Layout::kWeights>, start);
            add_steps<kSum, HasStarts>(weights, x, at + 4 * first, start_at, worth, totals);
            if (Sums<Layout>::kAreSeveral) end_group(totals);
        }
    }
}

// A tile's header has a number for each row.
template <class Vector, class Number>
HM_INLINE Vector of_part(const Number (&numbers)[kTileRows], int part) {
    return load<Vector>(numbers + part % kParts * kLanes);
}

template <class Layout, int Tokens, class Tiles>
__attribute__((noinline)) void rows_32(const Tiles& given, int first) {
    using Input = InputRun<Layout::kWeights>;
    constexpr int kAllParts = Tiles::kAllParts;
    const Tiles tiles = given;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const int8_t*>(tiles.inputs[first + t]);
    Floats totals[Tokens][kAllParts];
    clear(totals);
    for (size_t run = 0, runs = tiles.cols / Layout::kWeights; run < runs; ++run) {
        const size_t start = Layout::start(run), at = run * sizeof(Input);
        Ints dots[Tokens][kAllParts];
        clear(dots, Sums<Layout>::kAreSeveral);
        tiles.prefetch_next(start - kStepBytes);  // the run's numbers
        add_run<Layout, kStartsCentred<Layout>>(tiles, start, x, at, dots);
        HM_UNROLL
        for (int part = 0; part < kAllParts; ++part) {
            const uint8_t* tile = tiles.of(part);
            const Floats d = Layout::scale(tile, run, part % kParts), centre = Layout::centre(tile, run, part % kParts);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const Input& input = *reinterpret_cast<const Input*>(x[t] + at);
                Floats dot = to_floats(dots[t][part]);
                if constexpr (Layout::kHasMin)
                    dot = fma(dot, d, Layout::min(tile, run, part % kParts) * input.sum);
                else if constexpr (kStartsCentred<Layout> || (Layout::kHasFixedCentre && Layout::kCentre == 0))
                    dot *= d;
                else
                    dot = fma(-centre, all(input.sum), dot) * d;
                totals[t][part] = fma(dot, all(input.scale), totals[t][part]);
            }
        }
        end_group(totals);
    }
    if constexpr (Layout::kHasHeader) {
        HM_UNROLL
        for (int i = 0; i < Tokens * kAllParts; ++i) {
            const int t = i / kAllParts, part = i % kAllParts;
            totals[t][part] *= of_part<Floats>(reinterpret_cast<const TileHeader*>(tiles.of(part))->scale, part);
        }
    }
    tiles.store_sums(totals, first);
}

template <int Tokens, class Tiles>
__attribute__((noinline)) void rows_w8a8(const Tiles& given, int first) {
    constexpr int kAllParts = Tiles::kAllParts;
    const Tiles tiles = given;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const int8_t*>(tiles.inputs[first + t]) + sizeof(InputRow);
    Ints dots[Tokens][kAllParts];
    clear(dots);
    for (size_t col = 0, cols = tiles.cols; col < cols; col += 32)
        add_run<SignedBytes>(tiles, sizeof(TileHeader) + kTileRows * col, x, col, dots);
    Floats totals[Tokens][kAllParts];
    HM_UNROLL
    for (int i = 0; i < Tokens * kAllParts; ++i) {
        const int t = i / kAllParts, part = i % kAllParts;
        const TileHeader& header = *reinterpret_cast<const TileHeader*>(tiles.of(part));
        const InputRow& input = *static_cast<const InputRow*>(tiles.inputs[first + t]);
        const Words sum = Words(dots[t][part] - SignedBytes::kCentre * input.sum) + of_part<Words>(header.bias, part);
        totals[t][part] = to_floats(Ints(sum)) * of_part<Floats>(header.scale, part) * input.scale;
    }
    tiles.store_sums(totals, first);
}

template <class Layout>
void multiply_32(const TileJob& job) {
    cover<kGroupTokens>(job,
                        [](auto count, const auto& tiles, int first) { rows_32<Layout, count.value>(tiles, first); });
}

void multiply_w8a8(const TileJob& job) {
    cover<kGroupTokens>(job, [](auto count, const auto& tiles, int first) { rows_w8a8<count.value>(tiles, first); });
}

}  // namespace
}  // namespace hm
