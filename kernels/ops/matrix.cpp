#include "ops/matrix.h"

#include "formats/half.h"

namespace hm {

Matrix::Matrix(Context& context, const Format& type, int stack, int height, int width)
    : format(type), count(stack), rows(height), cols(width), tile_bytes(type.tile_bytes(width)) {
    require(count > 0 && rows > 0 && cols > 0, "a matrix cannot be empty");
    require(cols % format.block_weights == 0, "a row must be a whole number of blocks");
    require(format.type != Type::I8 || cols <= 1 << 16, "an int8 row this long could overflow its 32-bit sum");
    data_ = context.arena.allocate(bytes());
}

void Matrix::load_rows(Context& context, int64_t first, Rows<const uint8_t> source) {
    require(static_cast<size_t>(source.cols) == format.row_bytes(cols), "the rows have the wrong number of bytes");
    require(first >= 0 && first + source.rows <= int64_t{count} * rows, "the rows lie outside the matrix");
    // A tile's worth at a time, since its rows share every cache line.
    for_each_row(context, ceil_div(source.rows, kTileRows), tile_bytes / 8, [&](int64_t group) {
        for (int64_t i = group * kTileRows; i < std::min<int64_t>(source.rows, (group + 1) * kTileRows); ++i) {
            const int index = (first + i) / rows, row = (first + i) % rows;
            put_row(format, source[i], cols, row % kTileRows, data_.get() + offset(index, row / kTileRows));
        }
    });
}

void Matrix::set_scales(const float* scales, const int32_t* biases, InputRange range) {
    require(format.type == Type::I8, "only I8 matrices have separate scales");
    input_range = range;
    for (int index = 0; index < count; ++index)
        for (int row = 0; row < rows; ++row) {
            auto* header = reinterpret_cast<TileHeaderI8*>(data_.get() + offset(index, row / kTileRows));
            header->scale[row % kTileRows] = *scales++;
            header->bias[row % kTileRows] = *biases++;
        }
}

void Matrix::dequantize_row(int index, int row, float* out) const {
    require(format.type != Type::I8, "rows cannot be looked up in a W8A8 matrix");
    require(index >= 0 && index < count && row >= 0 && row < rows, "the row lies outside the matrix");
    for (int b = 0; b < cols / format.block_weights; ++b) {
        PlainBlock block;
        get_block(format, tile(index, row / kTileRows), row % kTileRows, b, block);
        for (int i = 0; i < format.block_weights; ++i) *out++ = block[i];
    }
}

void dequantize_rows(const Format& format, Rows<const uint8_t> blocks, Rows<float> out) {
    require(out.cols % format.block_weights == 0 && blocks.has_shape(out.rows, format.row_bytes(out.cols)),
            "the output has the wrong shape");
    float* value = out.data;
    for (const uint8_t* bytes = blocks[0]; bytes < blocks[blocks.rows]; bytes += format.block_bytes) {
        PlainBlock block;
        format.unpack(bytes, block);
        for (int i = 0; i < format.block_weights; ++i) *value++ = block[i];
    }
}

void quantize_rows(Context& context, const Format& format, Rows<const float> source, Rows<uint8_t> out) {
    require(format.quantize, "there is no quantizer for this type");
    require(source.cols % format.block_weights == 0, "a row must be a whole number of blocks");
    require(out.has_shape(source.rows, format.row_bytes(source.cols)), "the output has the wrong shape");
    for_each_row(context, source.rows, source.cols, [&](int64_t row) {
        int unfit = 0;
        for (int i = 0; i < source.cols; ++i) unfit |= !(std::fabs(source[row][i]) <= kHalfMax);
        require(!unfit, "a weight is NaN, infinite or beyond the range of float16");
        for (int b = 0; b < source.cols / format.block_weights; ++b)
            format.quantize(source[row] + b * format.block_weights, out[row] + b * format.block_bytes);
    });
}

}  // namespace hm
