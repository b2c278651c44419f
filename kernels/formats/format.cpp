#include "formats/format.h"

#include <stdexcept>
#include <string>

#include "formats/quantize.h"
#include "formats/unpack_codebooks.h"

namespace hm {
namespace {

template <class Block, void (*kUnpack)(const Block&, UnpackedBlock&)>
void from_bytes(const uint8_t* bytes, UnpackedBlock& out) {
    Block block;
    std::memcpy(&block, bytes, sizeof block);
    kUnpack(block, out);
}

// A row of the table. A block's 16-bit numbers take its first `before` bytes, or else its last `after` bytes. Tiles
// interleave those two bytes at a time, and the rest of the block four at a time. MXFP4's number is one byte.
template <class Block, void (*kUnpack)(const Block&, UnpackedBlock&)>
constexpr Format entry(Type type, const char* name, int weights, int before, int after = 0,
                       void (*quantize)(const float*, uint8_t*) = nullptr) {
    constexpr int bytes = sizeof(Block);
    const Format::Run first = after ? Format::Run{bytes - after, 4} : Format::Run{before, before == 1 ? 1 : 2};
    const Format::Run second{bytes - first.bytes, after ? 2 : 4};
    const int header = type == Type::I8 || type == Type::NVFP4 ? sizeof(TileHeader) : 0;
    return {type, name, weights, bytes, header, {first, second}, from_bytes<Block, kUnpack>, quantize};
}

constexpr Format kFormats[kTypeCount] = {
    entry<float, unpack_f32>(Type::F32, "F32", 1, 0),
    entry<Half, unpack_f16>(Type::F16, "F16", 1, 2),
    entry<uint16_t, unpack_bf16>(Type::BF16, "BF16", 1, 2),
    entry<int8_t[32], unpack_i8>(Type::I8, "I8", 32, 0),
    entry<BlockNibbles<Half>, unpack_q4_0>(Type::Q4_0, "Q4_0", 32, 2),
    entry<BlockQ4_1, unpack_q4_1>(Type::Q4_1, "Q4_1", 32, 4),
    entry<BlockQ5_0, unpack_q5_0>(Type::Q5_0, "Q5_0", 32, 2, 0, quantize_q5_0),
    entry<BlockQ5_1, unpack_q5_1>(Type::Q5_1, "Q5_1", 32, 4),
    entry<BlockQ8_0, unpack_q8_0>(Type::Q8_0, "Q8_0", 32, 2, 0, quantize_q8_0),
    entry<BlockNibbles<Half>, unpack_iq4_nl>(Type::IQ4_NL, "IQ4_NL", 32, 2, 0, quantize_iq4_nl),
    entry<BlockIQ4_XS, unpack_iq4_xs>(Type::IQ4_XS, "IQ4_XS", 256, 4),
    entry<BlockQ2_K, unpack_q2_k>(Type::Q2_K, "Q2_K", 256, 0, 4, quantize_q2_k),
    entry<BlockQ3_K, unpack_q3_k>(Type::Q3_K, "Q3_K", 256, 0, 2, quantize_q3_k),
    entry<BlockQ4_K, unpack_q4_k>(Type::Q4_K, "Q4_K", 256, 4, 0, quantize_q4_k),
    entry<BlockQ5_K, unpack_q5_k>(Type::Q5_K, "Q5_K", 256, 4, 0, quantize_q5_k),
    entry<BlockQ6_K, unpack_q6_k>(Type::Q6_K, "Q6_K", 256, 0, 2, quantize_q6_k),
    entry<BlockNibbles<uint16_t>, unpack_i4_32_bf16>(Type::I4_32_BF16, "I4_32_BF16", 32, 2),
    entry<BlockNibbles<float>, unpack_i4_32>(Type::I4_32, "I4_32", 32, 0),
    entry<BlockI4_256, unpack_i4_256>(Type::I4_256, "I4_256", 256, 0),
    entry<BlockZeroPoint<4, 32>, unpack_zero_point>(Type::Z4_32, "Z4_32", 32, 0),
    entry<BlockZeroPoint<4, 128>, unpack_zero_point>(Type::Z4_128, "Z4_128", 128, 0),
    entry<BlockZeroPoint<8, 32>, unpack_zero_point>(Type::Z8_32, "Z8_32", 32, 0),
    entry<BlockZeroPoint<8, 128>, unpack_zero_point>(Type::Z8_128, "Z8_128", 128, 0),
    entry<BlockMXFP4, unpack_mxfp4>(Type::MXFP4, "MXFP4", 32, 1),
    entry<BlockNVFP4, unpack_nvfp4>(Type::NVFP4, "NVFP4", 64, 0),
    entry<BlockQ2_0, unpack_q2_0>(Type::Q2_0, "Q2_0", 64, 2),
    entry<BlockIQ1_S, unpack_iq1_s>(Type::IQ1_S, "IQ1_S", 256, 2),
    entry<BlockIQ1_M, unpack_iq1_m>(Type::IQ1_M, "IQ1_M", 256, 0),
    entry<BlockIQ2_XXS, unpack_iq2_xxs>(Type::IQ2_XXS, "IQ2_XXS", 256, 2),
    entry<BlockIQ2_XS, unpack_iq2_xs>(Type::IQ2_XS, "IQ2_XS", 256, 2),
    entry<BlockIQ2_S, unpack_iq2_s>(Type::IQ2_S, "IQ2_S", 256, 2),
    entry<BlockIQ3_XXS, unpack_iq3_xxs>(Type::IQ3_XXS, "IQ3_XXS", 256, 2),
    entry<BlockIQ3_S, unpack_iq3_s>(Type::IQ3_S, "IQ3_S", 256, 2),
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
        else if (width == 2)
            for (; at < end; at += 2) copy(at, kTileRows * at + lane, 2);
        else
            for (; at < end; at += 1) copy(at, kTileRows * at + lane, 1);
    }
}

// Four pieces of four bytes from each of four rows: a 4 x 4 transposition, in what any target has.
void put_square(const uint8_t* source, size_t row_bytes, uint8_t* out) {
    using Four = uint32_t __attribute__((vector_size(16)));
    Four rows[4];
    for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], source + i * row_bytes, sizeof(Four));
    constexpr Four kLow{0, 4, 1, 5}, kHigh{2, 6, 3, 7};
    for (int round = 0; round < 2; ++round) {
        const Four a = rows[0], b = rows[1], c = rows[2], d = rows[3];
        rows[0] = __builtin_shuffle(a, c, kLow);
        rows[1] = __builtin_shuffle(a, c, kHigh);
        rows[2] = __builtin_shuffle(b, d, kLow);
        rows[3] = __builtin_shuffle(b, d, kHigh);
    }
    for (int i = 0; i < 4; ++i) std::memcpy(out + i * 4 * kTileRows, &rows[i], sizeof(Four));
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

void put_rows(const Format& format, const uint8_t* source, int cols, uint8_t* tile) {
    constexpr size_t kWriteAhead = 2048;  // bytes
    const size_t row_bytes = format.row_bytes(cols);
    tile += format.header_bytes;
    for (size_t at = 0; at < row_bytes;)
        for (const auto [bytes, width] : format.runs) {
            const size_t end = bytes == format.block_bytes ? row_bytes : at + bytes;  // one run joins the next
            for (; width == 4 && at + 16 <= end; at += 16)
                for (int row = 0; row < kTileRows; row += 4) {
                    // The core's prefetcher cannot follow sixteen short rows, so the next tile's are fetched in order.
                    __builtin_prefetch(source + kTileRows * (row_bytes + at + row), 0, 2);
                    __builtin_prefetch(tile + kTileRows * (at + row) + kWriteAhead, 1, 3);
                    put_square(source + row * row_bytes + at, row_bytes, tile + kTileRows * at + 4 * row);
                }
            for (; at < end; at += width)
                for (int row = 0; row < kTileRows; ++row) {
                    const uint8_t* piece = source + row * row_bytes + at;
                    if (width == 4)
                        std::memcpy(tile + kTileRows * at + 4 * row, piece, 4);
                    else if (width == 2)
                        std::memcpy(tile + kTileRows * at + 2 * row, piece, 2);
                    else
                        tile[kTileRows * at + row] = *piece;
                }
        }
}

void get_block(const Format& format, const uint8_t* tile, int row, int block, UnpackedBlock& out) {
    uint8_t bytes[sizeof(BlockQ6_K)];  // the largest
    const size_t start = size_t{1} * block * format.block_bytes;
    for_each_piece(format, row, block, [&](size_t in_row, size_t in_tile, int width) {
        std::memcpy(bytes + (in_row - start), tile + in_tile, width);
    });
    format.unpack(bytes, out);
}

}  // namespace hm
