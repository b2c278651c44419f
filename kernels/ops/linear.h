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

// Runs of tiles, each a task, where `others` such lists are in the same job. Long runs keep the prefetcher going and
// the activations in cache; several a thread even out the finish.
Split split_tiles(const Context& context, int tiles, int others, int longest);

// out = x matrix^T + bias. `bias` may be null. With a stack, x and out hold one head for each matrix.
void linear(Context& context, const Matrix& matrix, const float* bias, Rows<const float> x, Rows<float> out);

// out[t] = the row of `table` numbered ids[t].
void embed(Context& context, const Matrix& table, const int32_t* ids, Rows<float> out);

}  // namespace hm
