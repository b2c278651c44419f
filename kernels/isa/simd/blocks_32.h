// Runs of 32 weights: the block types with a float scale for each, and W8A8, which has one for the whole row.
#pragma once

#include "isa/simd/layouts_32.h"

namespace hm {
namespace {

// totals += the run's integer dot products, with its centre still in them.
template <class Layout, int Tokens>
HM_INLINE void add_run(const uint8_t* data, const uint8_t* next, const int8_t* const (&x)[Tokens], size_t at,
                       Ints (&totals)[Tokens][kParts]) {
    // Products of whole bytes would overflow 16 bits at once, so those go a nibble at a time.
    constexpr int kPlanes = kNarrowSums && Layout::kBits == 8 ? 2 : 1, kRunSteps = Layout::kWeights / 4;
    constexpr int kSum = kNarrowSums && Layout::kBits == 5 ? 4 : kRunSteps;
    HM_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
        HM_UNROLL
        for (int start = 0; start < kRunSteps; start += kSum) {
            const auto weights = [&](int step, int part) HM_LAMBDA {
                if (plane + part == 0 && (start + step) * kStepBytes < Layout::kRunBytes)
                    prefetch(next + (start + step) * kStepBytes);
                const Ints whole = Layout::weights(data, start + step, part);
                return kPlanes == 2 ? nibbles(whole, plane) : whole;
            };
            const auto worth = [&](int) HM_LAMBDA { return as_scale(Ints{} + (1 << 4 * plane), 0); };
            add_steps<kSum>(weights, x, at + 4 * start, worth, totals);
            if (kPlanes * kRunSteps > kSum) end_group(totals);
        }
    }
}

template <class Layout, int Tokens>
void rows_32(const TileJob& job, int first) {
    using Input = InputRun<Layout::kWeights>;
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const int8_t*>(job.inputs[first + t]);
    Floats totals[Tokens][kParts];
    clear(totals);
    for (size_t run = 0, runs = job.cols / Layout::kWeights; run < runs; ++run) {
        const size_t start = Layout::start(run), at = run * sizeof(Input);
        Ints dots[Tokens][kParts] = {};
        prefetch(job.next + start - kStepBytes);  // the run's numbers
        add_run<Layout>(job.tile + start, job.next + start, x, at, dots);
        HM_UNROLL
        for (int part = 0; part < kParts; ++part) {
            const Floats d = Layout::scale(job.tile, run, part), centre = Layout::centre(job.tile, run, part);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const Input& input = *reinterpret_cast<const Input*>(x[t] + at);
                Floats dot = to_floats(dots[t][part]);
                if constexpr (Layout::kHasMin)
                    dot = fma(dot, d, Layout::min(job.tile, run, part) * input.sum);
                else
                    dot = (Layout::kIsCentred ? dot : fma(-centre, all(input.sum), dot)) * d;
                totals[t][part] = fma(dot, all(input.scale), totals[t][part]);
            }
        }
        end_group(totals);
    }
    if constexpr (Layout::kHasHeader) {
        const float* scales = reinterpret_cast<const TileHeader*>(job.tile)->scale;
        HM_UNROLL
        for (int i = 0; i < Tokens * kParts; ++i)
            totals[i / kParts][i % kParts] *= load<Floats>(scales + i % kParts * kLanes);
    }
    store_sums(totals, job, first);
}

template <int Tokens>
void rows_w8a8(const TileJob& job, int first) {
    const int8_t* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const int8_t*>(job.inputs[first + t]) + sizeof(InputRow);
    Ints dots[Tokens][kParts] = {};
    for (size_t col = 0, cols = job.cols; col < cols; col += 32) {
        const size_t start = sizeof(TileHeader) + kTileRows * col;
        add_run<SignedBytes>(job.tile + start, job.next + start, x, col, dots);
    }
    const auto* header = reinterpret_cast<const TileHeader*>(job.tile);
    Floats totals[Tokens][kParts];
    HM_UNROLL
    for (int i = 0; i < Tokens * kParts; ++i) {
        const int t = i / kParts, part = i % kParts;
        const InputRow& input = *static_cast<const InputRow*>(job.inputs[first + t]);
        const Words sum =
            Words(dots[t][part] - SignedBytes::kCentre * input.sum) + load<Words>(header->bias + kLanes * part);
        totals[t][part] = to_floats(Ints(sum)) * load<Floats>(header->scale + kLanes * part) * input.scale;
    }
    store_sums(totals, job, first);
}

template <class Layout>
void multiply_32(const TileJob& job) {
    for_each_tile(job, [](const TileJob& one) {
        for_token_groups<kGroupTokens>(one.tokens,
                                       [&](auto count, int first) { rows_32<Layout, count.value>(one, first); });
    });
}

void multiply_w8a8(const TileJob& job) {
    for_each_tile(job, [](const TileJob& one) {
        for_token_groups<kGroupTokens>(one.tokens, [&](auto count, int first) { rows_w8a8<count.value>(one, first); });
    });
}

}  // namespace
}  // namespace hm
