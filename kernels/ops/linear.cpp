#include "ops/linear.h"

#include <cstring>

namespace hm {

Encoded encode_for(Context& context, const Matrix& matrix, Rows<const float> x, Scratch& scratch) {
    require(x.cols == matrix.cols, "the input is not as wide as the matrix");
    const Encoder* encoder = matmul_for(context, matrix).encoder;
    if (!encoder) return {reinterpret_cast<const uint8_t*>(x.data), x.cols * sizeof(float)};
    const size_t stride = encoder->bytes(x.cols);
    uint8_t* data = scratch.get<uint8_t>(stride * x.rows);
    for_each_row(context, x.rows, x.cols,
                 [&](int64_t row) { encoder->encode(x[row], x.cols, matrix.input_range, data + row * stride); });
    return {data, stride};
}

Runs::Runs(const Context& context, const Matrix& matrix, int64_t repeats, int longest)
    : pool_(context.pool), matrix_(matrix), repeats_(std::max<int64_t>(repeats, 1)), longest_(longest) {
    require(matrix.nodes() == pool_.nodes(), "the matrix belongs to another pool");
}

void linear(Context& context, const Matrix& matrix, const float* bias, Rows<const float> x, Rows<float> out) {
    const int heads = matrix.count;
    require(x.cols == heads * matrix.cols && out.has_shape(x.rows, heads * matrix.rows),
            "the operands do not fit the matrix");
    const Encoded encoded = encode_for(context, matrix, {x.data, x.rows * heads, matrix.cols}, context.encoded[0]);
    const auto multiply = matmul_for(context, matrix).multiply;
    const Split tokens = split_tokens(x.rows);
    const Runs runs(context, matrix, heads * tokens.parts, 32);
    if (x.rows == 0) return;
    context.pool.for_each_on_nodes(
        [&](int node) { return runs.tasks(node); },
        [&](int node, int64_t task) {
            const auto place = [&](int64_t which) {
                return std::pair(which / tokens.parts / runs.count(node),
                                 runs.run(node, which / tokens.parts % runs.count(node)));
            };
            const auto [head, run] = place(task);
            const auto [next_head, next_run] = place(runs.after(node, task));
            const int first = tokens.begin(task % tokens.parts), count = tokens.end(task % tokens.parts) - first;
            const void* inputs[kMaxTileTokens];
            for (int t = 0; t < count; ++t) inputs[t] = encoded[int64_t{first + t} * heads + head];
            alignas(64) float sums[kMaxTileTokens][kTileRows];
            for (int tile = run.begin; tile < run.end; ++tile) {
                const uint8_t* next = tile + 1 < run.end ? matrix.tile(node, head, tile + 1)
                                                         : matrix.tile(node, next_head, next_run.begin);
                multiply({matrix.tile(node, head, tile), next, matrix.cols, inputs, count, sums[0], kTileRows});
                const int row = head * matrix.rows + tile * kTileRows;
                const int rows = std::min(kTileRows, matrix.rows - tile * kTileRows);
                for (int t = 0; t < count; ++t) {
                    float* __restrict y = out[first + t] + row;
                    if (!bias && rows == kTileRows)
                        std::memcpy(y, sums[t], sizeof sums[t]);  // a fixed size, so a few vector moves
                    else
                        for (int r = 0; r < rows; ++r) y[r] = bias ? sums[t][r] + bias[row + r] : sums[t][r];
                }
            }
        });
}

void embed(Context& context, const Matrix& table, const int32_t* ids, Rows<float> out) {
    require(out.cols == table.cols, "the output has the wrong shape");
    for_each_row(context, out.rows, out.cols, [&](int64_t t) { table.dequantize_row(0, ids[t], out[t]); });
}

}  // namespace hm
