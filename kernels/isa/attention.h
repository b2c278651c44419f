// The kernels of attention over a KV cache. Both of its products are in integers, of 16 or of 8 bits. Those run at two
// or four times the rate of floats, and their sums are exact in any order. Data only, so that ISA files can include it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hm {

constexpr int kPageSize = 128;
// A wider query is cut into pieces of so many bytes of levels, each with a unit of its own. That rounds it more finely,
// and the keys that it meets stay in L1.
constexpr int kPieceBytes = 256;

// How large the levels may be, so that no dot product overflows 32 bits. With 8 bits the largest level sees to that.
// With 16, a score is at most the product of two rows' lengths, and a value's sum at most kStored times the weights'
// sum.
template <class Level>
struct LevelLimits {
    static constexpr bool kIsWide = sizeof(Level) == 2;
    static constexpr float kStored = kIsWide ? 8191 : 127;
    static constexpr float kRounded = kIsWide ? 32767 : 127;
    static constexpr float kLength = kIsWide ? 46300 : __builtin_inff();
    static constexpr float kWeightsSum = kIsWide ? 262000 : __builtin_inff();
};

constexpr float kLeastUnit = 1e-30f;  // a row whose levels would be worth less counts as zeros

// A piece of a query, or a query's weights for one page.
struct RoundedRow {
    alignas(64) uint8_t levels[kPieceBytes];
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

// Some columns of one part of the keys.
struct KeyPiece {
    int part, first, width;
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
    // scores[row * kPageSize + position] is set to each query times each key's piece, or `adds` that to what it holds.
    void (*score)(const CacheRows& keys, KeyPiece piece, const RoundedRow* queries, int rows, bool adds, float* scores,
                  Ahead& ahead);
    // The softmax of one query's scores from `first` to `stop`, before its division. Each weight is multiplied by its
    // value's unit before it is rounded. All of `value_units` must be finite, or else the sums will not be.
    ScoreStats (*weigh)(const float* scores, int first, int stop, float scale, const float* value_units,
                        RoundedRow& weights);
    // sums[row * width + i] = the values' weighted sum.
    void (*sum_values)(const CacheRows& values, const RoundedRow* weights, int rows, float* sums, Ahead& ahead);
};

}  // namespace hm
