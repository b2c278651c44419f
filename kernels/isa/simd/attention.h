// Attention's kernels. The cache holds plain rows, and each product first lays a strip of them out so that a lane is
// one output: a position for the scores, and a dimension for the values. All of a block's queries then share the strip.
#pragma once

#include "isa/simd/encode.h"
#include "isa/simd/rowwise.h"

namespace hm {
namespace {

// The block of sums that stays in registers.
constexpr int kStripVectors = 2, kStripRows = kRegisters >= 32 ? 12 : 4;
constexpr int kStripLanes = kStripVectors * kLanes;

// A step is 32 bits of each lane: two levels of 16 bits, or four of 8.
template <class Level>
constexpr int kStepLevels = 4 / sizeof(Level);

template <class Level>
HM_INLINE Ints as_step(Ints words) {
    return sizeof(Level) == 2 ? as_pairs(Shorts(words)) : words ^ each_byte(kQuadCentre);
}

// Writes x / unit as levels, and returns their sum if they have 8 bits.
template <class Level>
HM_INLINE int round_to_levels(const float* x, int count, float unit, void* out) {
    const float factor = unit > kLeastUnit ? 1 / unit : 0;
    Words sums{};
    for (int i = 0; i < count; i += kLanes) {
        const Words levels = Words(fma(load<Floats>(x + i), all(factor), all(0x1.8p23f))) - 0x4b400000;
        if constexpr (sizeof(Level) == 2)
            store(static_cast<Level*>(out) + i, __builtin_convertvector(levels, VectorOf<int16_t, 2 * kLanes>::Type));
        else
            store_bytes(static_cast<Level*>(out) + i, Ints(levels));
        sums += levels;
    }
    return sizeof(Level) == 2 ? 0 : reduce(sums, [](Words a, Words b) HM_LAMBDA { return a + b; });
}

HM_INLINE float sum_of(Floats x) {
    return reduce(x, [](Floats a, Floats b) HM_LAMBDA { return a + b; });
}

// The larger of two units. An infinite key could give a score that the softmax ignores, so that becomes NaN, which
// fails the request.
HM_INLINE float coarser(float unit, float other) {
    unit = unit < other ? other : unit;
    return unit + unit * 0;
}

// For a key, a value or a query.
template <class Level>
HM_INLINE float unit_for(const float* x, int count, float largest_level) {
    using Limits = LevelLimits<Level>;
    Floats squares{};
    for (int i = 0; Limits::kIsWide && i < count; i += kLanes)
        squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    const float by_length = Limits::kIsWide ? __builtin_sqrtf(sum_of(squares)) / Limits::kLength : 0;
    return coarser(largest_magnitude(x, count) / largest_level, by_length);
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
    out.sum = round_to_levels<Level>(x, count, out.unit, out.levels);
}

template <class Level, bool IsWhole>
HM_INLINE ScoreStats weigh_page(const float* scores, int first, int stop, float scale, const float* value_units,
                                RoundedRow& weights) {
    const auto larger = [](Floats a, Floats b) HM_LAMBDA { return a > b ? a : b; };
    const auto if_seen = [&](int i, Floats x, float otherwise) HM_LAMBDA {
        if (IsWhole) return x;
        const Ints position = lane_numbers() + i;
        return ((position >= first) & (position < stop)) ? x : all(otherwise);
    };
    Floats largest = all(-__builtin_inff());
    HM_UNROLL
    for (int i = 0; i < kPageSize; i += kLanes)
        largest = larger(largest, if_seen(i, load<Floats>(scores + i), -__builtin_inff()));
    const float max = scale * reduce(largest, larger);

    alignas(64) float scaled[kPageSize];
    Floats sum{}, scaled_sum{};
    HM_UNROLL
    for (int i = 0; i < kPageSize; i += kLanes) {
        const Floats weight = if_seen(i, exp(fma(if_seen(i, load<Floats>(scores + i), 0), all(scale), all(-max))), 0);
        sum += weight;
        const Floats own = weight * load<Floats>(value_units + i);
        scaled_sum += own;
        store(scaled + i, own);
    }
    using Limits = LevelLimits<Level>;
    const float by_sum = Limits::kIsWide ? sum_of(scaled_sum) * (1 / Limits::kWeightsSum) : 0;
    weights.unit = coarser(largest_magnitude(scaled, kPageSize) * (1 / Limits::kRounded), by_sum);
    weights.sum = round_to_levels<Level>(scaled, kPageSize, weights.unit, weights.levels);
    return {max, sum_of(sum)};
}

template <class Level>
ScoreStats weigh(const float* scores, int first, int stop, float scale, const float* value_units, RoundedRow& weights) {
    if (first <= 0 && stop >= kPageSize) return weigh_page<Level, true>(scores, 0, 0, scale, value_units, weights);
    return weigh_page<Level, false>(scores, first, stop, scale, value_units, weights);
}

HM_INLINE void prefetch_line(Ahead& ahead) {
    if (ahead.next >= ahead.end) return;
    prefetch(ahead.next);
    ahead.next += kStepBytes;
}

struct Strip {
    const Ints (*steps)[kStripVectors];  // from `first_step` to `stop_step`
    int first_step, stop_step;
    const float* lane_units;  // or null, if they are 1
    bool adds;                // to what `out` holds
    float* out;
    int out_stride;
};

template <class Level, int Rows, int Vectors>
__attribute__((noinline)) void multiply_strip(const Strip& given, const RoundedRow* rows, int first_row,
                                              Ahead& given_ahead) {
    const Strip strip = given;
    Ahead ahead = given_ahead;
    rows += first_row;
    Ints sums[Rows][Vectors];
    HM_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
        sums[i / Vectors][i % Vectors] = Ints{} - (sizeof(Level) == 1 ? kQuadCentre * rows[i / Vectors].sum : 0);
    HM_LOOP
    for (ptrdiff_t step = strip.first_step; step < strip.stop_step; ++step) {
        prefetch_line(ahead);
        Ints lanes[Vectors];
        HM_UNROLL
        for (int v = 0; v < Vectors; ++v) lanes[v] = strip.steps[step][v];
        HM_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
            const auto* levels = reinterpret_cast<const Level*>(rows[i / Vectors].levels + 4 * step);
            Ints& sum = sums[i / Vectors][i % Vectors];
            if constexpr (sizeof(Level) == 2)
                sum = add_pairs(sum, lanes[i % Vectors], levels);
            else
                sum = add_quads(sum, lanes[i % Vectors], levels);
        }
    }
    given_ahead = ahead;
    const auto finish = [&](auto result) HM_LAMBDA {
        HM_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
            const int row = i / Vectors, v = i % Vectors;
            float* at = strip.out + (first_row + row) * strip.out_stride + v * kLanes;
            store(at, result(to_floats(sums[row][v]) * rows[row].unit, v * kLanes, at));
        }
    };
    if (!strip.lane_units)
        finish([&](Floats x, int, float*) HM_LAMBDA { return x; });
    else if (!strip.adds)
        finish([&](Floats x, int lane, float*) HM_LAMBDA { return x * load<Floats>(strip.lane_units + lane); });
    else
        finish([&](Floats x, int lane, float* at)
                   HM_LAMBDA { return fma(x, load<Floats>(strip.lane_units + lane), load<Floats>(at)); });
}

template <class Level>
HM_INLINE void multiply_strip(const Strip& strip, int vectors, const RoundedRow* rows, int count, Ahead& ahead) {
    for_token_groups<kStripRows>(count, [&](auto group, int first_row) {
        with_count<kStripVectors>(vectors, 0, [&](auto width, int) {
            multiply_strip<Level, decltype(group)::value, width.value>(strip, rows, first_row, ahead);
        });
    });
}

// How many of a strip's vectors hold any of so many lanes.
HM_INLINE int strip_vectors(int lanes) { return lanes < kStripLanes ? (lanes + kLanes - 1) / kLanes : kStripVectors; }

// A square of 32-bit words, by as many perfect shuffles as its side has bits.
HM_INLINE void transpose(Ints (&rows)[kLanes]) {
    const Ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
    HM_UNROLL
    for (int side = 1; side < kLanes; side *= 2) {
        Ints mixed[kLanes];
        HM_UNROLL
        for (int i = 0; i < kLanes; ++i)
            mixed[i] = __builtin_shuffle(rows[i / 2], rows[i / 2 + kLanes / 2], low + i % 2 * kLanes / 2);
        HM_UNROLL
        for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
}

template <class Level>
void score(const CacheRows& keys, KeyPiece piece, const RoundedRow* queries, int rows, bool adds, float* scores,
           Ahead& ahead) {
    const int step_count = piece.width / kStepLevels<Level>;
    const size_t start = piece.first * sizeof(Level);
    Ints steps[kPieceBytes / 4][kStripVectors];
    for (int first = keys.first; first < keys.stop; first += kStripLanes) {
        const int vectors = strip_vectors(keys.stop - first);
        for (int v = 0; v < vectors; ++v)
            for (int step = 0; step < step_count; step += kLanes) {
                Ints square[kLanes];
                HM_UNROLL
                for (int i = 0; i < kLanes; ++i)
                    square[i] = load(keys.levels[first + v * kLanes + i] + start + 4 * step);
                transpose(square);
                HM_UNROLL
                for (int i = 0; i < kLanes; ++i) {
                    steps[step + i][v] = as_step<Level>(square[i]);
                    if (i % 2 == 0) prefetch_line(ahead);
                }
            }
        const Strip strip{steps, 0, step_count, keys.units + first, adds, scores + first, kPageSize};
        multiply_strip<Level>(strip, vectors, queries, rows, ahead);
    }
}

template <class Level>
void sum_values(const CacheRows& values, const RoundedRow* weights, int rows, float* sums, Ahead& ahead) {
    constexpr int kLevels = kStepLevels<Level>;
    const int first_step = values.first / kLevels, stop_step = (values.stop + kLevels - 1) / kLevels;
    Ints steps[kPageSize / kLevels][kStripVectors];
    for (int first = 0; first < values.width; first += kStripLanes) {
        const int vectors = strip_vectors(values.width - first);
        for (int step = first_step; step < stop_step; ++step) {
            prefetch_line(ahead);
            for (int v = 0; v < vectors; ++v) {
                Words words{};
                HM_UNROLL
                for (int i = 0; i < kLevels; ++i) {
                    const uint8_t* at = values.levels[step * kLevels + i] + sizeof(Level) * (first + v * kLanes);
                    words |= Words(kLevels == 2 ? widen_shorts(at) : widen_bytes(at)) << (32 / kLevels * i);
                }
                steps[step][v] = as_step<Level>(Ints(words));
            }
        }
        const Strip strip{steps, first_step, stop_step, nullptr, false, sums + first, values.width};
        multiply_strip<Level>(strip, vectors, weights, rows, ahead);
    }
}

void hadamard(float* x, int count, int block) {
    const float factor = 1 / __builtin_sqrtf(block);
    for (int i = 0; i < count; i += kLanes) {
        Floats own = load<Floats>(x + i) * factor;
        HM_UNROLL
        for (int distance = 1; distance < kLanes; distance *= 2) {
            const Floats other = __builtin_shuffle(own, lane_numbers() ^ distance);
            own = (lane_numbers() & distance) != 0 ? other - own : own + other;
        }
        store(x + i, own);
    }
    for (int distance = kLanes; distance < block; distance *= 2)
        for (int i = 0; i < count; i += kLanes) {
            if (i & distance) continue;
            const Floats early = load<Floats>(x + i), late = load<Floats>(x + i + distance);
            store(x + i, early + late);
            store(x + i + distance, early - late);
        }
}

template <class Level>
constexpr AttentionKernels kAttention{store_row<Level>, round_query<Level>, score<Level>, weigh<Level>,
                                      sum_values<Level>};

}  // namespace
}  // namespace hm
