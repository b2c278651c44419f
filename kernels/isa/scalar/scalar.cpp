// The scalar twins: each kernel's meaning in plain C++, and what runs on a CPU for which we have nothing better.
#include <algorithm>

#include "formats/format.h"
#include "formats/half.h"
#include "isa/isa.h"

namespace hm {
namespace {

constexpr int paired(int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }

// Compares bit patterns, so that a NaN wins and reaches the output instead of being rounded away.
float scale_for(const float* x, int count) {
    uint32_t largest = 0;
    for (int i = 0; i < count; ++i) largest = std::max(largest, bit_cast<uint32_t>(x[i]) & 0x7fffffff);
    return bit_cast<float>(largest) / 127;
}

int to_int8(float x, InputRange range) {
    if (range.scale == 0) return 0;
    return static_cast<int>(std::nearbyint(std::fmin(std::fmax(x / range.scale + range.offset, -128.f), 127.f)));
}

void encode_256(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<Input256*>(out); cols > 0; cols -= 256, x += 256, ++block) {
        *block = {{}, {}, {}, scale_for(x, 256)};
        for (int i = 0; i < 256; ++i) {
            block->q[i] = to_int8(x[i], {block->scale, 0});
            block->sums16[paired(i / 16)] += block->q[i];
            block->sums32[paired(i / 32)] += block->q[i];
        }
    }
}

void encode_32(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<Input32*>(out); cols > 0; cols -= 32, x += 32, ++block) {
        block->scale = scale_for(x, 32);
        for (int i = 0; i < 32; ++i) block->q[paired(i)] = to_int8(x[i], {block->scale, 0});
    }
}

void encode_row(const float* x, int cols, InputRange range, void* out) {
    auto* header = static_cast<InputRow*>(out);
    header->scale = 1;  // a static scale is already part of the weights' scales
    if (range.scale == 0) header->scale = range.scale = scale_for(x, cols);
    auto* q = reinterpret_cast<int16_t*>(header + 1);
    for (int i = 0; i < cols; ++i) q[paired(i)] = to_int8(x[i], range);
}

constexpr Encoder kEncoder256{[](int cols) { return cols / 256 * sizeof(Input256); }, encode_256};
constexpr Encoder kEncoder32{[](int cols) { return cols / 32 * sizeof(Input32); }, encode_32};
constexpr Encoder kEncoderRow{[](int cols) { return sizeof(InputRow) + cols * sizeof(int16_t); }, encode_row};

// Sums, over the blocks of each row in order, what prepare(block, its number) returns for each token's input.
template <class Sum, class Block, class Prepare, class Finish>
void sum_blocks(const TileJob& job, Type type, Prepare prepare, Finish finish) {
    const Format& format = format_of(type);
    for (int row = 0; row < kTileRows; ++row) {
        Sum sums[kMaxTileTokens] = {};
        for (int b = 0; b < job.cols / format.block_weights; ++b) {
            Block block;
            get_block(format, job.tile, row, b, &block);
            const auto dot = prepare(block, b);
            for (int t = 0; t < job.tokens; ++t) sums[t] += dot(job.inputs[t]);
        }
        for (int t = 0; t < job.tokens; ++t) job.out[t * job.out_stride + row] = finish(sums[t], row, job.inputs[t]);
    }
}

constexpr auto kAsItIs = [](float sum, int, const void*) { return sum; };

template <Type kType>
void multiply_float(const TileJob& job) {
    const auto prepare = [](const uint8_t (&bytes)[4], int col) {
        float weight;
        format_of(kType).dequantize(bytes, &weight);
        return [=](const void* input) { return weight * static_cast<const float*>(input)[col]; };
    };
    sum_blocks<float, uint8_t[4]>(job, kType, prepare, kAsItIs);
}

int dot_32(const int8_t* weights, const int16_t* x) {
    int sum = 0;
    for (int i = 0; i < 32; ++i) sum += weights[i] * x[paired(i)];
    return sum;
}

void multiply_i8(const TileJob& job) {
    const auto* header = reinterpret_cast<const TileHeaderI8*>(job.tile);
    const auto prepare = [](const int8_t (&block)[32], int b) {
        return [&block, b](const void* input) {
            return dot_32(block, reinterpret_cast<const int16_t*>(static_cast<const InputRow*>(input) + 1) + 32 * b);
        };
    };
    sum_blocks<int64_t, int8_t[32]>(job, Type::I8, prepare, [&](int64_t sum, int row, const void* input) {
        return (sum + header->bias[row]) * header->scale[row] * static_cast<const InputRow*>(input)->scale;
    });
}

void multiply_q8_0(const TileJob& job) {
    const auto prepare = [](const BlockQ8_0& block, int b) {
        return [&block, b](const void* input) {
            const Input32& x = static_cast<const Input32*>(input)[b];
            return dot_32(block.q, x.q) * (half_to_float(block.d) * x.scale);
        };
    };
    sum_blocks<float, BlockQ8_0>(job, Type::Q8_0, prepare, kAsItIs);
}

template <Type kType, class Block>
void multiply_k(const TileJob& job) {
    const auto prepare = [](const Block& packed, int b) {
        return [block = unpack(packed), b](const void* input) {
            const Input256& x = static_cast<const Input256*>(input)[b];
            int scaled = 0, mins = 0;
            for (int group = 0; group < 16; ++group) {
                int dot = 0;
                for (int i = 16 * group; i < 16 * group + 16; ++i) dot += block.q[i] * x.q[i];
                scaled += block.scale[group] * dot;
                mins += block.min[group] * x.sums16[paired(group)];
            }
            return scaled * (block.d * x.scale) - mins * (block.dmin * x.scale);
        };
    };
    sum_blocks<float, Block>(job, kType, prepare, kAsItIs);
}

void swiglu(const float* gate, const float* up, float* out) {
    for (int i = 0; i < kTileRows; ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}

ScoreStats exp_scores(float* scores, int visible, float scale) {
    ScoreStats stats{*std::max_element(scores, scores + visible) * scale, 0};
    for (int i = 0; i < visible; ++i) stats.sum += scores[i] = std::exp(scores[i] * scale - stats.max);
    std::fill(scores + visible, scores + kPageSize, 0.f);
    return stats;
}

void blend(float* sum, float keep, const float* x, float weight, int count) {
    for (int i = 0; i < count; ++i) sum[i] = sum[i] * keep + x[i] * weight;
}

void to_halves(const float* x, int count, Half* out) { std::transform(x, x + count, out, float_to_half); }

uint64_t read_streams(const uint8_t* data, size_t bytes, int streams) {
    const auto* words = reinterpret_cast<const uint64_t*>(data);
    const size_t run = bytes / 8 / streams;
    uint64_t sum = 0;
    for (size_t line = 0; line < run; line += 8)
        for (int s = 0; s < streams; ++s)
            for (int i = 0; i < 8; ++i) sum ^= words[s * run + line + i];
    return sum;
}

int64_t multiply_flat_out(int64_t rounds) {
    int8_t a[256] = {}, b[256] = {};
    for (int64_t round = 0; round < rounds; ++round) {
        asm volatile("" : : "r"(a), "r"(b) : "memory");
        int sum = 0;
        for (int i = 0; i < 256; ++i) sum += a[i] * b[i];
        asm volatile("" : : "r"(sum));
    }
    return rounds * 256;
}

}  // namespace

const Isa kScalar{
    "scalar",
    {
        {nullptr, multiply_float<Type::F32>},
        {nullptr, multiply_float<Type::F16>},
        {nullptr, multiply_float<Type::BF16>},
        {&kEncoderRow, multiply_i8},
        {&kEncoder32, multiply_q8_0},
        {&kEncoder256, multiply_k<Type::Q4_K, BlockQ4_K>},
        {&kEncoder256, multiply_k<Type::Q6_K, BlockQ6_K>},
    },
    swiglu,
    exp_scores,
    blend,
    to_halves,
    read_streams,
    multiply_flat_out,
};

}  // namespace hm
