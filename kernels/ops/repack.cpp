#include "ops/repack.h"

#include "formats/half.h"

namespace hm {
namespace {

constexpr const char* kMisfit = "the arrays' shapes do not fit together";

void split_nibbles(const uint8_t* __restrict pairs, int64_t count, uint8_t* __restrict out) {
    for (int64_t i = 0; i < count; ++i) {
        out[2 * i] = pairs[i] & 15;
        out[2 * i + 1] = pairs[i] >> 4;
    }
}

// Calls visit(row, col) in narrow strips of columns, so that both a matrix and its transpose stay in the cache.
template <class Visit>
void in_strips(int rows, int cols, const Visit& visit) {
    constexpr int kSide = 16;
    for (int first_col = 0; first_col < cols; first_col += kSide)
        for (int row = 0; row < rows; ++row)
            for (int col = first_col; col < std::min(cols, first_col + kSide); ++col) visit(row, col);
}

// Byte i of each run holds its levels i and i + Half.
template <int Half>
void join_nibbles(const uint8_t* __restrict levels, int count, uint8_t flip, uint8_t* __restrict out) {
    for (int run = 0; run < count / (2 * Half); ++run, levels += 2 * Half, out += Half)
        for (int i = 0; i < Half; ++i) out[i] = ((levels[i] ^ flip) & 15) | (levels[i + Half] ^ flip) << 4;
}

float fp8_to_float(uint8_t bits) {
    // As a float16, these bits are 1 / 256 of their value.
    return (bits & 127) == 127 ? NAN : half_to_float((bits & 128) << 8 | (bits & 127) << 7) * 256;
}

}  // namespace

void unpack_levels(Packing packing, Rows<const uint8_t> packed, Rows<uint8_t> levels) {
    const int words = packed.cols / 4;
    switch (packing) {
        case Packing::kAlongRows:
            require(levels.has_shape(packed.rows, 2 * packed.cols), kMisfit);
            return split_nibbles(packed.data, int64_t{packed.rows} * packed.cols, levels.data);
        case Packing::kRowPairs:
            require(levels.has_shape(2 * packed.rows, packed.cols), kMisfit);
            for (int row = 0; row < levels.rows; ++row)
                std::transform(packed[row / 2], packed[row / 2 + 1], levels[row],
                               [shift = row % 2 * 4](uint8_t pair) { return pair >> shift & 15; });
            return;
        case Packing::kGptq4:
            require(levels.has_shape(words, 8 * packed.rows), kMisfit);
            return in_strips(words, packed.rows, [=](int row, int word) {
                split_nibbles(packed[word] + 4 * row, 4, levels[row] + 8 * word);
            });
        case Packing::kGptq8:
            require(levels.has_shape(words, 4 * packed.rows), kMisfit);
            return in_strips(words, packed.rows, [=](int row, int word) {
                std::memcpy(levels[row] + 4 * word, packed[word] + 4 * row, 4);
            });
        case Packing::kAwq:
            require(levels.has_shape(8 * words, packed.rows), kMisfit);
            return in_strips(levels.rows, levels.cols, [=](int row, int col) {
                const int place = row % 8 / 2 + row % 2 * 4;
                levels[row][col] = packed[col][row / 8 * 4 + place / 2] >> (place % 2 * 4) & 15;
            });
    }
}

void pack_blocks(const Format& format, Rows<const uint8_t> headers, Rows<const uint8_t> levels, uint8_t flip,
                 Rows<uint8_t> out) {
    const int size = format.block_weights, level_bytes = format.block_bytes - headers.cols;
    require(levels.cols % size == 0 && out.has_shape(levels.rows, format.row_bytes(levels.cols)) &&
                headers.rows == int64_t{levels.rows} * (levels.cols / size) && headers.cols <= 4 && size % 32 == 0 &&
                (level_bytes == size || level_bytes == size / 2),
            kMisfit);
    for (int64_t b = 0; b < headers.rows; ++b) {
        const uint8_t* own = levels.data + b * size;
        uint8_t* q = out.data + b * format.block_bytes;
        for (int i = 0; i < headers.cols && i < 4; ++i) *q++ = headers[b][i];
        if (level_bytes == size)
            std::transform(own, own + size, q, [flip](uint8_t level) { return level ^ flip; });
        else if (format.type == Type::NVFP4)
            join_nibbles<8>(own, size, flip, q);
        else
            join_nibbles<16>(own, size, flip, q);
    }
}

void widen_fp8(Rows<const uint8_t> weights, Rows<const float> scales, int width, Rows<uint16_t> out) {
    require(width > 0 && scales.has_shape(weights.rows, ceil_div(weights.cols, width)) &&
                out.has_shape(weights.rows, weights.cols),
            kMisfit);
    float values[256];
    for (int bits = 0; bits < 256; ++bits) values[bits] = fp8_to_float(bits);
    for (int row = 0; row < weights.rows; ++row)
        for (int first = 0; first < weights.cols; first += width)
            std::transform(weights[row] + first, weights[row] + std::min(weights.cols, first + width), out[row] + first,
                           [&values, scale = scales[row][first / width]](uint8_t bits) {
                               return float_to_bfloat(values[bits] * scale);
                           });
}

}  // namespace hm
