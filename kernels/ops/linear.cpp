#include "ops/linear.h"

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

Split split_tiles(const Context& context, int tiles, int others, int longest) {
    constexpr int kTasksPerThread = 8;
    const int64_t for_balance = ceil_div(kTasksPerThread * context.pool.threads(), std::max(others, 1));
    return {tiles, static_cast<int>(std::min<int64_t>(tiles, std::max(for_balance, ceil_div(tiles, longest))))};
}

void linear(Context& context, const Matrix& matrix, const float* bias, Rows<const float> x, Rows<float> out) {
    const int heads = matrix.count;
    require(x.cols == heads * matrix.cols && out.has_shape(x.rows, heads * matrix.rows),
            "the operands do not fit the matrix");
    const Encoded encoded = encode_for(context, matrix, {x.data, x.rows * heads, matrix.cols}, context.encoded[0]);
    const auto multiply = matmul_for(context, matrix).multiply;
    const Split tokens = split_tokens(x.rows), tiles = split_tiles(context, matrix.tiles(), heads * tokens.parts, 32);
    context.pool.for_each(int64_t{heads} * tiles.parts * tokens.parts, [&](int64_t task) {
        const int head = task / tokens.parts / tiles.parts, run = task / tokens.parts % tiles.parts;
        const int first = tokens.begin(task % tokens.parts), count = tokens.end(task % tokens.parts) - first;
        const void* inputs[kMaxTileTokens];
        for (int t = 0; t < count; ++t) inputs[t] = encoded[int64_t{first + t} * heads + head];
        alignas(64) float sums[kMaxTileTokens][kTileRows];
        for (int tile = tiles.begin(run), end = tiles.end(run); tile < end; ++tile) {
            const uint8_t* next = matrix.tile(head, std::min(tile + 1, end - 1));
            multiply({matrix.tile(head, tile), next, matrix.cols, inputs, count, sums[0], kTileRows});
            const int row = head * matrix.rows + tile * kTileRows;
            const int rows = std::min(kTileRows, matrix.rows - tile * kTileRows);
            for (int t = 0; t < count; ++t) {
                float* __restrict y = out[first + t] + row;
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
