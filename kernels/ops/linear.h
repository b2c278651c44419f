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

// Cuts each node's tiles of a matrix into runs, and gives every run `repeats` tasks. Long runs keep the activations in
// cache; many tasks a thread even out the finish.
class Runs {
public:
    Runs(const Context& context, const Matrix& matrix, int64_t repeats, int longest);

    int64_t tasks(int node) const { return repeats_ * count(node); }
    int count(int node) const {
        const int64_t tiles = matrix_.tiles_on(node).size();
        return std::min(
            tiles, std::max(ceil_div(kTasksPerThread * pool_.threads_on(node), repeats_), ceil_div(tiles, longest_)));
    }
    Range run(int node, int64_t number) const {
        const Range tiles = matrix_.tiles_on(node);
        const Split split{static_cast<int>(tiles.size()), count(node)};
        return {tiles.begin + split.begin(number), tiles.begin + split.end(number)};
    }
    // What a worker will do after this task, unless it is stolen.
    int64_t after(int node, int64_t task) const { return std::min(task + 1, tasks(node) - 1); }

private:
    static constexpr int kTasksPerThread = 16;

    const Pool& pool_;
    const Matrix& matrix_;
    const int64_t repeats_;
    const int longest_;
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
