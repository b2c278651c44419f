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

// A lane is one column, so nothing is summed across lanes.
void read_state(const float* state, int rows, const float* key, const float* query, float* by_key, float* by_query) {
    Floats key_sums[kStateParts] = {}, query_sums[kStateParts] = {};
    for (int row = 0; row < rows; ++row) {
        const Floats k = all(key[row]), q = all(query[row]);
        HM_UNROLL
        for (int part = 0; part < kStateParts; ++part) {
            const Floats values = load<Floats>(state + row * kStateColumns + part * kLanes);
            key_sums[part] = fma(values, k, key_sums[part]);
            query_sums[part] = fma(values, q, query_sums[part]);
        }
    }
    HM_UNROLL
    for (int part = 0; part < kStateParts; ++part) {
        store(by_key + part * kLanes, key_sums[part]);
        store(by_query + part * kLanes, query_sums[part]);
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
