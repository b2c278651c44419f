// Float weights times float activations. The F16 kernel is also both products of attention.
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

template <Type kType, int Tokens>
void float_rows(const TileJob& job, int first) {
    constexpr size_t kColumnBytes = kTileRows * (kType == Type::F32 ? 4 : 2);
    const float* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const float*>(job.inputs[first + t]);
    Floats sums[Tokens][kParts] = {};
    const auto add_column = [&](size_t col) HM_LAMBDA {
        HM_UNROLL
        for (int part = 0; part < kParts; ++part) {
            const Floats weights = load_numbers<kType>(job.tile + col * kColumnBytes, part);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) sums[t][part] = fma(weights, all(x[t][col]), sums[t][part]);
        }
    };
    size_t col = 0;
    for (const size_t cols = job.cols; col + 2 <= cols; col += 2) {
        for (size_t at = 0; at < 2 * kColumnBytes; at += kStepBytes) prefetch(job.next + col * kColumnBytes + at);
        add_column(col);
        add_column(col + 1);
    }
    if (job.cols % 2) add_column(col);
    store_sums(sums, job, first);
}

template <Type kType>
void multiply_floats(const TileJob& job) {
    for_each_tile(job, [](const TileJob& one) {
        for_token_groups<kFloatTokens>(one.tokens,
                                       [&](auto count, int first) { float_rows<kType, count.value>(one, first); });
    });
}

}  // namespace
}  // namespace hm
