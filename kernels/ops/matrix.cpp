#include "ops/matrix.h"

#include <cstring>
#include <numeric>

#include "formats/half.h"

namespace hm {
namespace {

void widen(Type type, const uint8_t* source, int count, float* out) {
    const auto* bits = reinterpret_cast<const uint16_t*>(source);
    if (type == Type::F32)
        std::memcpy(out, source, count * sizeof(float));
    else if (type == Type::F16)
        std::transform(bits, bits + count, out, [](Half half) { return half_to_float(half); });
    else
        std::transform(bits, bits + count, out, [](uint16_t bfloat) { return bfloat_to_float(bfloat); });
}

// In proportion to the nodes' threads. Each tile that is left over goes where it adds least to a thread's work.
std::vector<Range> tiles_by_node(const Pool& pool, int64_t tiles) {
    std::vector<int64_t> counts;
    for (int node = 0; node < pool.nodes(); ++node) counts.push_back(tiles * pool.threads_on(node) / pool.threads());
    for (int64_t dealt = std::accumulate(counts.begin(), counts.end(), int64_t{0}); dealt < tiles; ++dealt) {
        int best = 0;
        for (int node = 1; node < pool.nodes(); ++node)
            if ((counts[node] + 1) * pool.threads_on(best) < (counts[best] + 1) * pool.threads_on(node)) best = node;
        ++counts[best];
    }
    std::vector<Range> ranges;
    for (const int64_t count : counts) {
        const int64_t begin = ranges.empty() ? 0 : ranges.back().end;
        ranges.push_back({begin, begin + count});
    }
    return ranges;
}

}  // namespace

Matrix::Matrix(Context& context, const Format& type, int stack, int height, int width, std::vector<Arena>* arenas)
    : format(type), count(stack), rows(height), cols(width), tile_bytes(type.tile_bytes(width)) {
    require(count > 0 && rows > 0 && cols > 0, "a matrix cannot be empty");
    require(cols % format.block_weights == 0, "a row must be a whole number of blocks");
    require(format.type != Type::I8 || cols <= 1 << 16, "an int8 row this long could overflow its 32-bit sum");
    for (const Range& own : tiles_by_node(context.pool, tiles())) {
        const int node = shards_.size();
        shards_.push_back(
            {own, (arenas ? *arenas : context.arenas).at(node).allocate(tile_bytes * own.size() * count)});
    }
}

std::vector<size_t> Matrix::bytes_by_node(const Context& context, const Format& format, int count, int rows, int cols) {
    std::vector<size_t> sizes;
    for (const Range& own : tiles_by_node(context.pool, ceil_div(rows, kTileRows)))
        sizes.push_back(round_up(format.tile_bytes(cols) * own.size() * count, kCacheLine));
    return sizes;
}

int Matrix::node_of(int row) const {
    int node = 0;
    while (row / kTileRows >= shards_[node].tiles.end) ++node;
    return node;
}

void Matrix::load_rows(Context& context, int64_t first, Rows<const uint8_t> source) {
    require(static_cast<size_t>(source.cols) == format.row_bytes(cols), "the rows have the wrong number of bytes");
    require(first >= 0 && first + source.rows <= int64_t{count} * rows, "the rows lie outside the matrix");
    require(nodes() == context.pool.nodes(), "the matrix belongs to another pool");
    // A task is the rows of one tile, since they share every cache line, and it runs on that tile's node.
    std::vector<std::vector<Range>> pieces(nodes());
    for (int64_t at = first, end = first + source.rows; at < end;) {
        const int row = at % rows;
        const int64_t stop = std::min(end, at + std::min(kTileRows - row % kTileRows, rows - row));
        pieces[node_of(row)].push_back({at, stop});
        at = stop;
    }
    const auto load_piece = [&](int node, int64_t task) {
        const auto [begin, end] = pieces[node][task];
        uint8_t* own = tile(node, begin / rows, begin % rows / kTileRows);
        if (end - begin == kTileRows) return put_rows(format, source[begin - first], cols, own);
        for (int64_t at = begin; at < end; ++at) put_row(format, source[at - first], cols, at % rows % kTileRows, own);
    };
    context.pool.for_each_on_nodes([&](int node) { return pieces[node].size(); }, load_piece);
}

void Matrix::set_scales(const float* scales, const int32_t* biases, InputRange range) {
    require(format.header_bytes, "this type has no separate scales");
    require(range.scale == 0 || format.type == Type::I8, "only int8 weights take a static range");
    input_range = range;
    for (int index = 0; index < count; ++index)
        for (int row = 0; row < rows; ++row) {
            auto* header = reinterpret_cast<TileHeader*>(tile_of(index, row));
            header->scale[row % kTileRows] = *scales++;
            header->bias[row % kTileRows] = *biases++;
        }
}

void Matrix::dequantize_row(int index, int row, float* out) const {
    require(format.type != Type::I8, "rows cannot be looked up in a W8A8 matrix");
    require(index >= 0 && index < count && row >= 0 && row < rows, "the row lies outside the matrix");
    read_row(format, tile_of(index, row), row % kTileRows, cols, out);
}

void read_row(const Format& format, const uint8_t* tile, int row, int cols, float* out) {
    if (format.block_weights == 1) {
        for (int col = 0; col < cols; ++col)
            widen(format.type, tile + (size_t{1} * col * kTileRows + row) * format.block_bytes, 1, out + col);
        return;
    }
    const float scale = format.type == Type::NVFP4 ? reinterpret_cast<const TileHeader*>(tile)->scale[row] : 1;
    for (int b = 0; b < cols / format.block_weights; ++b) {
        UnpackedBlock block;
        get_block(format, tile, row, b, block);
        for (int first = 0; first < format.block_weights; first += 16)
            for (int i = first; i < std::min(first + 16, format.block_weights); ++i)
                *out++ = (block.scale[first / 16] * block.q[i] - block.min[first / 16]) * scale;
    }
}

void dequantize_rows(const Format& format, Rows<const uint8_t> blocks, Rows<float> out) {
    require(out.cols % format.block_weights == 0 && blocks.has_shape(out.rows, format.row_bytes(out.cols)),
            "the output has the wrong shape");
    float* value = out.data;
    for (const uint8_t* bytes = blocks[0]; bytes < blocks[blocks.rows]; bytes += format.block_bytes) {
        UnpackedBlock block;
        format.unpack(bytes, block);
        for (int i = 0; i < format.block_weights; ++i) *value++ = block[i];
    }
}

void quantize_rows(Context& context, const Format& format, const Format& floats, Rows<const uint8_t> source,
                   Rows<uint8_t> out) {
    require(format.quantize && floats.block_weights == 1, "there is no quantizer for these types");
    const int cols = source.cols / floats.block_bytes, size = format.block_weights;
    require(cols % size == 0, "a row must be a whole number of blocks");
    require(out.has_shape(source.rows, format.row_bytes(cols)), "the output has the wrong shape");
    for_each_row(context, source.rows, cols, [&](int64_t row) {
        for (int b = 0; b < cols / size; ++b) {
            float values[256];
            widen(floats.type, source[row] + b * size * floats.block_bytes, size, values);
            int unfit = 0;
            for (int i = 0; i < size; ++i) unfit |= !(std::fabs(values[i]) <= kHalfMax);
            require(!unfit, "a weight is NaN, infinite or beyond the range of float16");
            format.quantize(values, out[row] + b * format.block_bytes);
        }
    });
}

}  // namespace hm
