// The kernels of recurrent layers: a short convolution, the delta rule, and a gated norm.
#pragma once

#include "isa/simd/rowwise.h"

namespace hm {
namespace {

constexpr int kStateParts = kStateColumns / kLanes;

void gated_norm(const float* x, const float* gate, const float* weight, float epsilon, float* out, int count) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    const float sum = reduce(squares, [](Floats a, Floats b) HM_LAMBDA { return a + b; });
    const float factor = 1 / __builtin_sqrtf(sum / count + epsilon);
    for (int i = 0; i < count; i += kLanes)
        store(out + i, load<Floats>(x + i) * factor * load<Floats>(weight + i) * silu(load<Floats>(gate + i)));
}

void convolve(const float* const* inputs, int taps, const float* weights, int stride, float* out, int count) {
    for (int c = 0; c < count; c += kLanes) {
        Floats sum{};
        for (int i = 0; i < taps; ++i)
            sum = fma(load<Floats>(weights + i * stride + c), load<Floats>(inputs[i] + c), sum);
        store(out + c, silu(sum));
    }
}

// A lane is one column, so nothing is summed across lanes. `rows` is even.
void read_state(const float* state, int rows, const float* key, const float* query, float* by_key, float* by_query) {
    // Eight chains of sums keep the multipliers busy. Where a row has too few vectors, odd rows have their own.
    constexpr int kWays = kStateParts < 4 ? 2 : 1;
    Floats key_sums[kWays][kStateParts] = {}, query_sums[kWays][kStateParts] = {};
    for (int first = 0; first < rows; first += kWays) {
        HM_UNROLL
        for (int i = 0; i < kWays * kStateParts; ++i) {
            const int way = i / kStateParts, part = i % kStateParts, row = first + way;
            const Floats values = load<Floats>(state + row * kStateColumns + part * kLanes);
            key_sums[way][part] = fma(values, all(key[row]), key_sums[way][part]);
            query_sums[way][part] = fma(values, all(query[row]), query_sums[way][part]);
        }
    }
    HM_UNROLL
    for (int part = 0; part < kStateParts; ++part) {
        const auto total = [&](const auto& sums)
                               HM_LAMBDA { return kWays == 1 ? sums[0][part] : sums[0][part] + sums[kWays - 1][part]; };
        store(by_key + part * kLanes, total(key_sums));
        store(by_query + part * kLanes, total(query_sums));
    }
}

void update_state(const float* from, int rows, const float* decays, int decay_stride, const float* key,
                  const float* update, float* to) {
    Floats updates[kStateParts];
    HM_UNROLL
    for (int part = 0; part < kStateParts; ++part) updates[part] = load<Floats>(update + part * kLanes);
    for (int row = 0; row < rows; ++row) {
        const Floats k = all(key[row]), decay = all(decays[row * decay_stride]);
        HM_UNROLL
        for (int part = 0; part < kStateParts; ++part) {
            const int at = row * kStateColumns + part * kLanes;
            // The decay is inside the fused multiply-add, where a tiny product makes no slow subnormal.
            store(to + at, fma(load<Floats>(from + at), decay, k * updates[part]));
        }
    }
}

}  // namespace
}  // namespace hm
