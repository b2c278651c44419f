// Small functions that several ops share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

namespace hm {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

inline void softmax(const float* logits, int count, float* out) {
    const float largest = *std::max_element(logits, logits + count);
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += out[i] = std::exp(logits[i] - largest);
    for (int i = 0; i < count; ++i) out[i] /= sum;
}

// Sixteen running sums: a fixed order that the compiler can still vectorize. `count` is a multiple of 16.
inline float dot(const float* a, const float* b, int count) {
    float sums[16] = {};
    for (int i = 0; i < count; i += 16)
        for (int lane = 0; lane < 16; ++lane) sums[lane] += a[i + lane] * b[i + lane];
    return std::accumulate(sums, sums + 16, 0.f);
}

}  // namespace hm
