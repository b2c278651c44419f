// Floats to int8 activations, with the same rounding as the scalar twin.
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

// Compares bit patterns, so that a NaN wins and reaches the output instead of being rounded away.
HM_INLINE float largest_magnitude(const float* x, int count) {
    const auto larger = [](Ints a, Ints b) HM_LAMBDA { return a > b ? a : b; };
    Ints largest{};
    for (int i = 0; i < count; i += kLanes) largest = larger(largest, load(x + i) & 0x7fffffff);
    const int32_t bits = reduce(largest, larger);
    return load<float>(&bits);
}

HM_INLINE float scale_for(const float* x, int count) { return largest_magnitude(x, count) / 127; }

// Writes `count` int8 values, and returns their sums by lane.
HM_INLINE Ints to_int8(const float* x, int count, InputRange range, int8_t* out) {
    Ints sums{};
    for (int i = 0; i < count; i += kLanes) {
        Floats level = range.scale == 0 ? Floats{} : load<Floats>(x + i) / range.scale + range.offset;
        level = level > -128 ? level : all(-128);
        level = level < 127 ? level : all(127);
        const Ints rounded = Ints(level + 0x1.8p23f) - 0x4b400000;  // to nearest even, in the mantissa's low bits
        store_bytes(out + i, rounded);
        sums += rounded;
    }
    return sums;
}

HM_INLINE int total(Ints x) {
    return reduce(x, [](Ints a, Ints b) HM_LAMBDA { return a + b; });
}

HM_INLINE void add_starts(Input256&) {}

HM_INLINE void add_starts(InputWithStarts& block) {
    for (int i = 0; i < 256; i += sizeof(Ints)) {
        Shorts sums = Shorts(mac_vectors(Ints{}, each_byte(kWrappingCentre), load(block.q + i)));
        for (int distance = 1; distance < 4; distance *= 2)
            sums += Shorts(__builtin_shuffle(Ints(sums), lane_numbers() ^ distance));
        for (int lane = 0; lane < kLanes; lane += 4) block.starts[i / 16 + lane / 4] = Ints(-sums)[lane];
    }
}

// If it IsTransposed, each 16 values are stored as a transposed square of four by four.
template <bool IsTransposed>
void encode_256(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<BlockInput*>(out); cols > 0; cols -= 256, x += 256, ++block) {
        const InputRange range{block->scale = scale_for(x, 256), 0};
        to_int8(x, 256, range, block->q);
        int16_t sums[16];
        for (int i = 0; i < 256; i += sizeof(Ints)) {
            constexpr int8_t kOnes[] = {1, 1, 1, 1};
            Ints fours = add_quads(Ints{} - 4 * kQuadCentre, load(block->q + i) ^ each_byte(kQuadCentre), kOnes);
            for (int distance = 1; distance < 4; distance *= 2)
                fours += __builtin_shuffle(fours, lane_numbers() ^ distance);
            HM_UNROLL
            for (int lane = 0; lane < kLanes; lane += 4) sums[i / 16 + lane / 4] = fours[lane];
        }
        HM_UNROLL
        for (int group = 0; group < 8; ++group) {
            block->sums16[group / 2 * 4 + group % 2] = sums[2 * group];
            block->sums16[group / 2 * 4 + group % 2 + 2] = sums[2 * group + 1];
            block->sums32[group / 4 * 4 + group % 2 * 2 + group / 2 % 2] = sums[2 * group] + sums[2 * group + 1];
        }
        for (int i = 0; IsTransposed && i < 256; i += sizeof(Ints))
            store(block->q + i, look_up(load(block->q + i), 0x0c080400 + (lane_numbers() & 3) * 0x01010101));
        add_starts(*block);
    }
}

template <int Count>
void encode_runs(const float* x, int cols, InputRange, void* out) {
    for (auto* run = static_cast<InputRun<Count>*>(out); cols > 0; cols -= Count, x += Count, ++run) {
        run->scale = scale_for(x, Count);
        const int sum = total(to_int8(x, Count, {run->scale, 0}, run->q));
        run->sum = sum;
        run->start = -128 * sum;
    }
}

inline void encode_row(const float* x, int cols, InputRange range, void* out) {
    auto* header = static_cast<InputRow*>(out);
    const float own_scale = scale_for(x, cols);
    header->scale = __builtin_isnan(own_scale) ? own_scale : 1;
    header->sum = total(to_int8(x, cols, range, reinterpret_cast<int8_t*>(header + 1)));
}

template <bool IsTransposed>
constexpr Encoder kEncoder256{[](int cols) { return cols / 256 * sizeof(BlockInput); }, encode_256<IsTransposed>};
template <int Count>
constexpr Encoder kEncoderRuns{[](int cols) { return cols / Count * sizeof(InputRun<Count>); }, encode_runs<Count>};
constexpr Encoder kEncoderRow{[](int cols) { return sizeof(InputRow) + cols; }, encode_row};

}  // namespace
}  // namespace hm
