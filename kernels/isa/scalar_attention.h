// The scalar twins of attention's kernels.
#pragma once

#include <algorithm>
#include <cmath>

#include "isa/attention.h"

namespace hm::scalar {

// NaN if any value is not finite.
inline float largest_magnitude(const float* x, int count) {
    float largest = 0;
    for (int i = 0; i < count; ++i) {
        if (!std::isfinite(x[i])) return NAN;
        largest = std::max(largest, std::fabs(x[i]));
    }
    return largest;
}

template <class Level>
void round_to_levels(const float* x, int count, float unit, void* out) {
    for (int i = 0; i < count; ++i)
        static_cast<Level*>(out)[i] = unit > kLeastUnit ? std::lrint(double{x[i]} * (1 / unit)) : 0;
}

template <class Level>
float store_row(const float* x, int count, void* levels) {
    const float unit = largest_magnitude(x, count) / LevelLimits<Level>::kStored;
    round_to_levels<Level>(x, count, unit, levels);
    return unit;
}

template <class Level>
void round_query(const float* x, int count, RoundedRow& out) {
    using Limits = LevelLimits<Level>;
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += std::fabs(x[i]);
    out.unit = std::max(largest_magnitude(x, count) * (1 / Limits::kRounded), sum * (1 / Limits::kRoundedSum));
    round_to_levels<Level>(x, count, out.unit, out.levels);
}

template <class Level>
int level(const uint8_t* levels, int at) {
    return reinterpret_cast<const Level*>(levels)[at];
}

template <class Level>
void score(const CacheRows& keys, const RoundedRow* queries, int rows, bool adds, float* scores, Ahead&) {
    for (int row = 0; row < rows; ++row)
        for (int key = keys.first; key < keys.stop; ++key) {
            int dot = 0;
            for (int i = 0; i < keys.width; ++i)
                dot += level<Level>(queries[row].levels, i) * level<Level>(keys.levels[key], i);
            float& score = scores[row * kPageSize + key];
            score = dot * queries[row].unit * keys.units[key] + (adds ? score : 0);
        }
}

template <class Level>
ScoreStats weigh(const float* scores, int first, int stop, float scale, const float* value_units, RoundedRow& weights) {
    first = std::max(first, 0);
    ScoreStats stats{*std::max_element(scores + first, scores + stop) * scale, 0};
    float scaled[kPageSize] = {};
    for (int i = first; i < stop; ++i) {
        const float weight = std::exp(scores[i] * scale - stats.max);
        stats.sum += weight;
        scaled[i] = weight * value_units[i];
    }
    round_query<Level>(scaled, kPageSize, weights);
    return stats;
}

template <class Level>
void sum_values(const CacheRows& values, const RoundedRow* weights, int rows, float* sums, Ahead&) {
    for (int row = 0; row < rows; ++row)
        for (int i = 0; i < values.width; ++i) {
            int dot = 0;
            for (int at = values.first; at < values.stop; ++at)
                dot += level<Level>(weights[row].levels, at) * level<Level>(values.levels[at], i);
            sums[row * values.width + i] = dot * weights[row].unit;
        }
}

inline void hadamard(float* x, int count, int block) {
    for (int i = 0; i < count; ++i) x[i] *= 1 / std::sqrt(static_cast<float>(block));
    for (int distance = 1; distance < block; distance *= 2)
        for (int i = 0; i < count; ++i) {
            if (i & distance) continue;
            const float early = x[i], late = x[i + distance];
            x[i] = early + late;
            x[i + distance] = early - late;
        }
}

template <class Level>
constexpr AttentionKernels kAttention{store_row<Level>, round_query<Level>, score<Level>, weigh<Level>,
                                      sum_values<Level>};

}  // namespace hm::scalar
