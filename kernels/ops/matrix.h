// A weight matrix in tiles, or a stack of them with one for each expert.
//
// It is cut across NUMA nodes by output rows, every matrix of a stack alike. So there is one copy, each node reads only
// its own memory, any routing loads the nodes equally, and no sum is split, which keeps the bits the same.
#pragma once

#include <memory>
#include <vector>

#include "formats/format.h"
#include "ops/context.h"

namespace hm {

// Tiles outlive the process in --expert-cache. Raise this whenever the same weights would give other bytes or places.
constexpr int kLayoutVersion = 2;

class Matrix {
public:
    // Allocates from the context's own arenas, unless others are given.
    Matrix(Context& context, const Format& format, int count, int rows, int cols, std::vector<Arena>* arenas = nullptr);

    // What such a matrix takes from each node's arena.
    static std::vector<size_t> bytes_by_node(const Context& context, const Format& format, int count, int rows,
                                             int cols);

    // Re-tiles rows as files store them. `first` counts rows through the whole stack.
    void load_rows(Context& context, int64_t first, Rows<const uint8_t> source);
    // For I8 and NVFP4: a scale for each row of the stack. Static W8A8 also has integer biases, and a range.
    void set_scales(const float* scales, const int32_t* biases, InputRange range);

    void dequantize_row(int index, int row, float* out) const;

    int tiles() const { return static_cast<int>(ceil_div(rows, kTileRows)); }  // the last is padded with zeros
    size_t bytes() const { return tile_bytes * tiles() * count; }
    int nodes() const { return shards_.size(); }
    Range tiles_on(int node) const { return shards_[node].tiles; }
    uint8_t* tile(int node, int index, int number) const {
        const Shard& shard = shards_[node];
        return shard.data.get() + (index * shard.tiles.size() + number - shard.tiles.begin) * tile_bytes;
    }

    const Format& format;
    const int count, rows, cols;
    const size_t tile_bytes;
    InputRange input_range;

private:
    struct Shard {
        Range tiles;
        std::shared_ptr<uint8_t> data;
    };

    int node_of(int row) const;
    uint8_t* tile_of(int index, int row) const { return tile(node_of(row), index, row / kTileRows); }

    std::vector<Shard> shards_;
};

// The values of one row of a tile. An I8 row is read as its levels.
void read_row(const Format& format, const uint8_t* tile, int row, int cols, float* out);

// The values of rows of blocks as files store them. On one thread: it is for small tensors and samples.
void dequantize_rows(const Format& format, Rows<const uint8_t> blocks, Rows<float> out);

// Quantizes rows of floats, of any of the three types, into rows of standard blocks.
void quantize_rows(Context& context, const Format& format, const Format& floats, Rows<const uint8_t> source,
                   Rows<uint8_t> out);

}  // namespace hm
