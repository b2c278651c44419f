#include "ops/export.h"

#include "formats/half.h"

namespace hm {
namespace {

constexpr const char* kMisfit = "the arrays' shapes do not fit the matrix";

// A task of to_int4. Its rows fill a cache line of the output, so that no two threads write to one.
constexpr int kTaskTiles = 8, kTaskRows = kTaskTiles * kTileRows, kTaskCols = 256;

void check(const Context& context, const Matrix& matrix, int index) {
    require(index >= 0 && index < matrix.count && matrix.nodes() == context.pool.nodes(),
            "the matrix lies outside the stack");
    require(matrix.rows % kTileRows == 0, "only whole tiles can be sent");
}

// Rounds a row to int8 levels, and returns what one level is worth.
float round_to_int8(const float* values, int count, int8_t* levels) {
    int32_t bits = 0;  // magnitudes order as integers, whose maximum a compiler may vectorize
    for (int i = 0; i < count; ++i) {
        int32_t own;
        std::memcpy(&own, values + i, sizeof own);
        bits = std::max(bits, own & INT32_MAX);
    }
    float largest;
    std::memcpy(&largest, &bits, sizeof bits);
    if (!(largest > 1e-30f && std::isfinite(largest))) {
        std::fill_n(levels, count, 0);
        return largest;
    }
    const float factor = 127 / largest;
    for (int i = 0; i < count; ++i) levels[i] = static_cast<int>(values[i] * factor + 128.5f) - 128;
    return largest / 127;
}

// What must be taken from a type's unpacked levels for them to run from -8 to 7.
int middle_level(Type type) {
    switch (type) {
        case Type::Q4_K:
        case Type::Q4_1:
        case Type::Z4_32:
        case Type::Z4_128:
            return 8;
        case Type::Q4_0:
        case Type::I4_32:
        case Type::I4_32_BF16:
        case Type::I4_256:
            return 0;
        default:
            throw std::invalid_argument("this type does not have 16 evenly spaced levels");
    }
}

struct Int4Group {
    uint16_t scale, offset;
};

// From weight = step * q - min. A group whose step is 0 is constant, and all of it goes into the offset.
Int4Group to_int4_group(const int8_t* q, float step, float min, int middle, bool is_bfloat, uint8_t* nibbles) {
    const auto narrowed = is_bfloat ? float_to_bfloat : float_to_half;
    if (step == 0) {
        std::fill_n(nibbles, kInt4Group, 0);
        return {narrowed(-min), narrowed(1)};
    }
    for (int i = 0; i < kInt4Group; ++i) nibbles[i] = (q[i] - middle) & 15;
    return {narrowed(step), narrowed(middle - min / step)};
}

}  // namespace

void copy_tiles(Context& context, const Matrix& matrix, int index, uint8_t* out) {
    check(context, matrix, index);
    const auto copy = [&](int node, int64_t task) {
        const int number = matrix.tiles_on(node).begin + task;
        std::memcpy(out + number * matrix.tile_bytes, matrix.tile(node, index, number), matrix.tile_bytes);
    };
    context.pool.for_each_on_nodes([&](int node) { return matrix.tiles_on(node).size(); }, copy);
}

void to_int8(Context& context, const Matrix& matrix, int index, Rows<int8_t> levels, float* scales) {
    check(context, matrix, index);
    require(levels.has_shape(matrix.cols, matrix.rows), kMisfit);
    const int cols = matrix.cols;
    const auto convert = [&](int node, int64_t task) {
        const int number = matrix.tiles_on(node).begin + task;
        const uint8_t* tile = matrix.tile(node, index, number);
        thread_local Scratch floats, bytes;
        float* values = floats.get<float>(cols);
        const Rows<int8_t> rounded{bytes.get<int8_t>(size_t{1} * kTileRows * cols), kTileRows, cols};
        for (int row = 0; row < kTileRows; ++row) {
            read_row(matrix.format, tile, row, cols, values);
            float& scale = scales[number * kTileRows + row];
            if (matrix.format.type == Type::I8) {
                scale = reinterpret_cast<const TileHeader*>(tile)->scale[row];
                std::copy_n(values, cols, rounded[row]);
            } else {
                scale = round_to_int8(values, cols, rounded[row]);
            }
        }
        for (int col = 0; col < cols; ++col)
            for (int row = 0; row < kTileRows; ++row) levels[col][number * kTileRows + row] = rounded[row][col];
    };
    context.pool.for_each_on_nodes([&](int node) { return matrix.tiles_on(node).size(); }, convert);
}

void to_int4(Context& context, const Matrix& matrix, int index, bool is_bfloat, Rows<uint8_t> levels,
             Rows<uint16_t> scales, Rows<uint16_t> offsets) {
    check(context, matrix, index);
    const int middle = middle_level(matrix.format.type), block_cols = matrix.format.block_weights;
    const int groups = matrix.cols / kInt4Group, pieces = ceil_div(matrix.cols, kTaskCols);
    require(levels.has_shape(matrix.cols, matrix.rows / 2) && scales.has_shape(groups, matrix.rows) &&
                offsets.has_shape(groups, matrix.rows),
            kMisfit);
    const auto convert = [&](int node, int64_t task) {
        const Range tiles = matrix.tiles_on(node);
        const int first_row = tiles.begin * kTileRows + task / pieces * kTaskRows;
        const int rows = std::min<int>(kTaskRows, tiles.end * kTileRows - first_row);
        const int first_col = task % pieces * kTaskCols, cols = std::min(kTaskCols, matrix.cols - first_col);
        const auto convert_row = [&](int row, uint8_t* nibbles) {
            const uint8_t* tile = matrix.tile(node, index, row / kTileRows);
            for (int col = first_col; col < first_col + cols; col += block_cols) {
                UnpackedBlock block;
                get_block(matrix.format, tile, row % kTileRows, col / block_cols, block);
                for (int at = 0; at < block_cols; at += kInt4Group, nibbles += kInt4Group) {
                    const Int4Group group = to_int4_group(block.q + at, block.scale[at / 16], block.min[at / 16],
                                                          middle, is_bfloat, nibbles);
                    scales[(col + at) / kInt4Group][row] = group.scale;
                    offsets[(col + at) / kInt4Group][row] = group.offset;
                }
            }
        };
        uint8_t pairs[kTaskRows / 2][kTaskCols], odd[kTaskCols];
        for (int pair = 0; pair < rows / 2; ++pair) {
            convert_row(first_row + 2 * pair, pairs[pair]);
            convert_row(first_row + 2 * pair + 1, odd);
            for (int col = 0; col < cols; ++col) pairs[pair][col] |= odd[col] << 4;
        }
        for (int col = 0; col < cols; ++col) {
            uint8_t* __restrict out = levels[first_col + col] + first_row / 2;
            for (int pair = 0; pair < rows / 2; ++pair) out[pair] = pairs[pair][col];
        }
    };
    const auto tasks_on = [&](int node) { return ceil_div(matrix.tiles_on(node).size(), kTaskTiles) * pieces; };
    context.pool.for_each_on_nodes(tasks_on, convert);
}

}  // namespace hm
