// Dense matmuls, and the pieces of them that the expert layer shares.
#pragma once

#include "ops/matrix.h"

namespace hm {

// Rows of activations in the form that one matrix's kernel reads.
struct Encoded {
    const uint8_t* data;
    size_t stride;

    const void* operator[](int64_t row) const { return data + row * stride; }
};

inline const Matmul& matmul_for(const Context& context, const Matrix& matrix) {
    if (matrix.input_range.scale != 0) return context.isa.static_w8a8;
    return context.isa.matmuls[static_cast<int>(matrix.format.type)];
}

Encoded encode_for(Context& context, const Matrix& matrix, Rows<const float> x, Scratch& scratch);

// Cuts [0, size) into `parts` nearly equal ranges.
struct Split {
    int size, parts;

    int begin(int64_t part) const { return part * size / parts; }
    int end(int64_t part) const { return begin(part + 1); }
};

inline Split split_tokens(int tokens) { return {tokens, static_cast<int>(ceil_div(tokens, kMaxTileTokens))}; }

// One job's outputs. With many tokens it has few tiles, so that its sums stay in L1. With few tokens it has many, so
// that it is read as long streams.
class JobSums {
public:
    static constexpr int kFewestTiles = 4, kMostTiles = 32;

    static int tiles_for(int tokens) { return tokens <= 2 ? kMostTiles : kFewestTiles; }

    explicit JobSums(int tokens) : stride(tiles_for(tokens) * kTileRows) {}

    // A run's tiles from `first` on, as many as one job takes.
    int tiles(int first, Range run) const { return std::min<int64_t>(stride / kTileRows, run.end - first); }
    float* operator[](int token) { return values_ + token * stride; }

    const int stride;

private:
    alignas(64) float values_[kMaxTileTokens * kFewestTiles * kTileRows];
};

// Cuts each node's tiles of a matrix into runs, and gives every run `repeats` tasks. Long runs keep the activations in
// cache; many tasks a thread even out the finish.
class Runs {
public:
    Runs(const Context& context, const Matrix& matrix, int64_t repeats, int tokens, int longest);

    int64_t tasks(int node) const { return repeats_ * count(node); }
    int count(int node) const {
        const int64_t tiles = matrix_.tiles_on(node).size();
        const int64_t wanted = ceil_div(kTasksPerThread * pool_.threads_on(node), repeats_);
        return std::min(ceil_div(tiles, unit_), std::max(wanted, ceil_div(tiles, longest_)));
    }
    Range run(int node, int64_t number) const {
        const Range tiles = matrix_.tiles_on(node);
        const Split units{static_cast<int>(ceil_div(tiles.size(), unit_)), count(node)};
        return {tiles.begin + unit_ * units.begin(number),
                std::min(tiles.end, tiles.begin + unit_ * units.end(number))};
    }
    // What a worker will do after this task, unless it is stolen.
    int64_t after(int node, int64_t task) const { return std::min(task + 1, tasks(node) - 1); }

private:
    static constexpr int kTasksPerThread = 16;

    const Pool& pool_;
    const Matrix& matrix_;
    const int64_t repeats_;
    const int longest_;
    int unit_;  // runs are whole jobs, unless that would leave the threads too few tasks
};

// out = x matrix^T + bias. With a stack, x and out hold one head for each matrix.
struct Projection {
    const Matrix* matrix;
    const float* bias;  // may be null
    Rows<float> out;
};

// Projections of one input. Neighbours whose kernels read the same form of it, such as Q4_K and Q6_K, are one matmul:
// the input is quantized once, and their tiles are one job for the pool.
void linear(Context& context, const std::vector<Projection>& projections, Rows<const float> x);

// out[t] = the row of `table` numbered ids[t].
void embed(Context& context, const Matrix& table, const int32_t* ids, Rows<float> out);

}  // namespace hm
