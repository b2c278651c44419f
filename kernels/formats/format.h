// The table of weight types, and moving rows into and out of tiles.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "formats/blocks.h"

namespace hm {

// Any block with its bit fields taken apart: weight i = scale[i / 16] * q[i] - min[i / 16].
struct UnpackedBlock {
    float scale[16], min[16];
    int8_t q[256];

    float operator[](int i) const { return scale[i / 16] * q[i] - min[i / 16]; }
};

struct Format {
    // A stretch of a block that is interleaved `width` bytes at a time.
    struct Run {
        int bytes, width;
    };

    Type type;
    const char* name;
    int block_weights, block_bytes;
    int header_bytes;  // at the start of each tile
    Run runs[2];
    void (*unpack)(const uint8_t* block, UnpackedBlock& out);
    void (*quantize)(const float* weights, uint8_t* block);  // null for types that we only read

    size_t row_bytes(int cols) const { return size_t{1} * cols / block_weights * block_bytes; }
    size_t tile_bytes(int cols) const { return header_bytes + kTileRows * row_bytes(cols); }
};

const Format& format_of(Type type);
const Format& format_named(std::string_view name);

// Gives a type's codewords, one value after another. It is told how many values those are, and which can occur.
using CodebookSource = std::function<std::vector<int>(const char* type, size_t count, const std::vector<int>& levels)>;
void fill_codebooks(const CodebookSource& source);
// As codebooks.h has them. It is empty for a type without a codebook.
std::vector<uint32_t> codewords_of(Type type);

// Copies one row, as files store it, into its place in a tile.
void put_row(const Format& format, const uint8_t* source, int cols, int row, uint8_t* tile);

// The same for all of a tile's rows, which lie one after another. Several times faster.
void put_rows(const Format& format, const uint8_t* source, int cols, uint8_t* tile);

// Block number `block` of one row of a tile. The scales in a tile's header are left out.
void get_block(const Format& format, const uint8_t* tile, int row, int block, UnpackedBlock& out);

}  // namespace hm
