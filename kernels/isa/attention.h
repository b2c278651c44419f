// The kernels of attention over a KV cache. Both of its products are in integers, of 16 or of 8 bits. Those run at two
// or four times the rate of floats, and their sums are exact in any order. Data only, so that ISA files can include it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hm {

constexpr int kPageSize = 128;
constexpr int kMaxHeadDim = 1024;

// How large the levels may be. A stored row times a rounded one then always fits 32 bits.
template <class Level>
struct LevelLimits {
    static constexpr bool kIsWide = sizeof(Level) == 2;
    static constexpr float kStored = kIsWide ? 8191 : 127;
    static constexpr float kRounded = kIsWide ? 32767 : 127;
    static constexpr float kRoundedSum = kIsWide ? 261000 : __builtin_inff();  // of the magnitudes
};

constexpr float kLeastUnit = 1e-30f;  // a row whose levels would be worth less counts as zeros

// A query, or a query's weights for one page.
struct RoundedRow {
    alignas(64) uint8_t levels[kMaxHeadDim * sizeof(int16_t)];
    float unit;   // what one level is worth; NaN if any value was not finite
    int32_t sum;  // of the levels
};

// Up to a page of keys or values, from anywhere in a cache. A kernel may read up to a cache line past a row's end.
struct CacheRows {
    int first, stop;  // the positions in use. The first is a multiple of 16.
    int width;        // a multiple of 16
    // These are valid up to the next multiple of 16 after `stop`.
    const uint8_t* levels[kPageSize];
    alignas(64) float units[kPageSize];
};

// Memory that a kernel prefetches as it goes, for the next one.
struct Ahead {
    const uint8_t *next, *end;
};

struct ScoreStats {
    float max, sum;
};

struct AttentionKernels {
    // Rounds a key or a value for the cache, and returns its unit.
    float (*store_row)(const float* x, int count, void* levels);
    void (*round_query)(const float* x, int count, RoundedRow& out);
    // scores[row * kPageSize + position] is set to each query times each key, or `adds` that to what it holds.
    void (*score)(const CacheRows& keys, const RoundedRow* queries, int rows, bool adds, float* scores, Ahead& ahead);
    // The softmax of one query's scores from `first` to `stop`, before its division. Each weight is multiplied by its
    // value's unit before it is rounded. All of `value_units` must be finite, or else the sums will not be.
    ScoreStats (*weigh)(const float* scores, int first, int stop, float scale, const float* value_units,
                        RoundedRow& weights);
    // sums[row * width + i] = the values' weighted sum.
    void (*sum_values)(const CacheRows& values, const RoundedRow* weights, int rows, float* sums, Ahead& ahead);
};

}  // namespace hm
