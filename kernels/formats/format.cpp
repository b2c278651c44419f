#include "formats/format.h"

#include <stdexcept>
#include <string>

#include "formats/half.h"
#include "formats/quantize.h"

namespace hm {
namespace {

template <class T>
T load(const uint8_t* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

void dequantize_f32(const uint8_t* block, float* weights) { *weights = load<float>(block); }
void dequantize_f16(const uint8_t* block, float* weights) { *weights = half_to_float(load<Half>(block)); }
void dequantize_bf16(const uint8_t* block, float* weights) { *weights = bfloat_to_float(load<uint16_t>(block)); }

void dequantize_q8_0(const uint8_t* bytes, float* weights) {
    const auto block = load<BlockQ8_0>(bytes);
    for (int i = 0; i < 32; ++i) weights[i] = half_to_float(block.d) * block.q[i];
}

template <class Block>
void dequantize_k(const uint8_t* bytes, float* weights) {
    const PlainBlock block = unpack(load<Block>(bytes));
    for (int i = 0; i < 256; ++i)
        weights[i] = block.d * block.scale[i / 16] * block.q[i] - block.dmin * block.min[i / 16];
}

constexpr Format kFormats[kTypeCount] = {
    {Type::F32, "F32", 1, 4, 0, {{4, 4}}, dequantize_f32, nullptr},
    {Type::F16, "F16", 1, 2, 0, {{2, 2}}, dequantize_f16, nullptr},
    {Type::BF16, "BF16", 1, 2, 0, {{2, 2}}, dequantize_bf16, nullptr},
    {Type::I8, "I8", 32, 32, sizeof(TileHeaderI8), {{32, 4}}, nullptr, nullptr},
    {Type::Q8_0, "Q8_0", 32, 34, 0, {{2, 2}, {32, 4}}, dequantize_q8_0, quantize_q8_0},
    {Type::Q4_K, "Q4_K", 256, 144, 0, {{144, 4}}, dequantize_k<BlockQ4_K>, quantize_q4_k},
    {Type::Q6_K, "Q6_K", 256, 210, 0, {{208, 4}, {2, 2}}, dequantize_k<BlockQ6_K>, quantize_q6_k},
};

// Calls copy(offset in the row, offset in the tile, width) for each piece of one block of one row.
template <class Copy>
void for_each_piece(const Format& format, int row, int block, Copy copy) {
    size_t at = size_t{1} * block * format.block_bytes;
    for (const auto [bytes, width] : format.runs) {
        const size_t end = at + bytes, lane = format.header_bytes + row * width;
        // Constant widths let each copy compile to one move.
        if (width == 4)
            for (; at < end; at += 4) copy(at, kTileRows * at + lane, 4);
        else
            for (; at < end; at += 2) copy(at, kTileRows * at + lane, 2);
    }
}

}  // namespace

const Format& format_of(Type type) { return kFormats[static_cast<int>(type)]; }

const Format& format_named(std::string_view name) {
    for (const Format& format : kFormats)
        if (name == format.name) return format;
    throw std::invalid_argument("there is no kernel for weight type " + std::string(name));
}

void put_row(const Format& format, const uint8_t* source, int cols, int row, uint8_t* tile) {
    for (int block = 0, blocks = cols / format.block_weights; block < blocks; ++block)
        for_each_piece(format, row, block, [=](size_t in_row, size_t in_tile, int width) {
            std::memcpy(tile + in_tile, source + in_row, width);
        });
}

void get_block(const Format& format, const uint8_t* tile, int row, int block, void* out) {
    const size_t start = size_t{1} * block * format.block_bytes;
    for_each_piece(format, row, block, [=](size_t in_row, size_t in_tile, int width) {
        std::memcpy(static_cast<uint8_t*>(out) + (in_row - start), tile + in_tile, width);
    });
}

PlainBlock unpack(const BlockQ4_K& block) {
    PlainBlock plain{half_to_float(block.d), half_to_float(block.dmin), {}, {}, {}};
    const uint8_t* bits = block.scales;
    for (int i = 0; i < 16; ++i) {
        const int group = i / 2;
        plain.scale[i] = group < 4 ? bits[group] & 63 : (bits[group + 4] & 15) | (bits[group - 4] >> 6) << 4;
        plain.min[i] = group < 4 ? bits[group + 4] & 63 : (bits[group + 4] >> 4) | (bits[group] >> 6) << 4;
    }
    for (int i = 0; i < 256; ++i) plain.q[i] = block.q[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15;
    return plain;
}

PlainBlock unpack(const BlockQ6_K& block) {
    PlainBlock plain{half_to_float(block.d), 0, {}, {}, {}};
    for (int i = 0; i < 16; ++i) plain.scale[i] = block.scales[i];
    for (int i = 0; i < 256; ++i) {
        const int half = i / 128, run = i / 32 % 4;
        const int low = block.low[64 * half + 32 * (run % 2) + i % 32] >> (run / 2 * 4) & 15;
        const int high = block.high[32 * half + i % 32] >> (2 * run) & 3;
        plain.q[i] = (low | high << 4) - 32;
    }
    return plain;
}

}  // namespace hm
