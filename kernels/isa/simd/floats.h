// Float weights times float activations.
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

template <Type kType, int Tokens, class Tiles>
__attribute__((noinline)) void float_rows(const Tiles& given, int first) {
    constexpr size_t kColumnBytes = kTileRows * (kType == Type::F32 ? 4 : 2);
    const Tiles tiles = given;
    const float* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const float*>(tiles.inputs[first + t]);
    Floats sums[Tokens][Tiles::kAllParts] = {};
    const auto add_column = [&](size_t col) HM_LAMBDA {
        HM_UNROLL
        for (int part = 0; part < Tiles::kAllParts; ++part) {
            const Floats weights = load_numbers<kType>(tiles.of(part) + col * kColumnBytes, part % kParts);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) sums[t][part] = fma(weights, all(x[t][col]), sums[t][part]);
        }
    };
    size_t col = 0;
    for (const size_t cols = tiles.cols; col + 2 <= cols; col += 2) {
        for (size_t at = 0; at < 2 * kColumnBytes; at += kStepBytes) tiles.prefetch_next(col * kColumnBytes + at);
        add_column(col);
        add_column(col + 1);
    }
    if (tiles.cols % 2) add_column(col);
    tiles.store_sums(sums, first);
}

template <Type kType>
void multiply_floats(const TileJob& job) {
    cover<kFloatTokens>(job,
                        [](auto count, const auto& tiles, int first) { float_rows<kType, count.value>(tiles, first); });
}

}  // namespace
}  // namespace hm
