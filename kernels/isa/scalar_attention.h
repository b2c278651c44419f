// The scalar twins of attention's kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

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
float unit_for(const float* x, int count, float largest_level) {
    const float length = std::sqrt(std::inner_product(x, x + count, x, 0.f));
    const float unit = std::max(largest_magnitude(x, count) / largest_level, length / LevelLimits<Level>::kLength);
    return std::isfinite(unit) ? unit : NAN;
}

template <class Level>
float store_row(const float* x, int count, void* levels) {
    const float unit = unit_for<Level>(x, count, LevelLimits<Level>::kStored);
    round_to_levels<Level>(x, count, unit, levels);
    return unit;
}

template <class Level>
void round_query(const float* x, int count, RoundedRow& out) {
    out.unit = unit_for<Level>(x, count, LevelLimits<Level>::kRounded);
    round_to_levels<Level>(x, count, out.unit, out.levels);
}

template <class Level>
int level(const uint8_t* levels, int at) {
    return reinterpret_cast<const Level*>(levels)[at];
}

template <class Level>
void score(const CacheRows& keys, KeyPiece piece, const RoundedRow* queries, int rows, bool adds, float* scores,
           Ahead&) {
    for (int row = 0; row < rows; ++row)
        for (int key = keys.first; key < keys.stop; ++key) {
            int dot = 0;
            for (int i = 0; i < piece.width; ++i)
                dot += level<Level>(queries[row].levels, i) * level<Level>(keys.levels[key], piece.first + i);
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
    using Limits = LevelLimits<Level>;
    const float by_sum = std::accumulate(scaled, scaled + kPageSize, 0.f) * (1 / Limits::kWeightsSum);
    weights.unit = std::max(largest_magnitude(scaled, kPageSize) * (1 / Limits::kRounded), by_sum);
    round_to_levels<Level>(scaled, kPageSize, weights.unit, weights.levels);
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
