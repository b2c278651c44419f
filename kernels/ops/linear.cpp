#include "ops/linear.h"

namespace hm {

Encoded encode_for(Context& context, const Matrix& matrix, Rows<const float> x, Scratch& scratch) {
    require(x.cols == matrix.cols, "the input is not as wide as the matrix");
    const Encoder* encoder = matmul_for(context, matrix).encoder;
    if (!encoder) return {reinterpret_cast<const uint8_t*>(x.data), x.cols * sizeof(float)};
    // An odd number of cache lines, so that the same block of many rows spreads over all of L1's sets.
    const size_t stride = (ceil_div(encoder->bytes(x.cols), 64) | 1) * 64;
    context.pool.label("encode");
    uint8_t* data = scratch.get<uint8_t>(stride * x.rows);
    for_each_row(context, x.rows, x.cols,
                 [&](int64_t row) { encoder->encode(x[row], x.cols, matrix.input_range, data + row * stride); });
    return {data, stride};
}

Runs::Runs(const Context& context, const Matrix& matrix, int64_t repeats, int tokens, int longest)
    : pool_(context.pool),
      matrix_(matrix),
      repeats_(std::max<int64_t>(repeats, 1)),
      longest_(longest),
      unit_(JobSums::tiles_for(tokens)) {
    require(matrix.nodes() == pool_.nodes(), "the matrix belongs to another pool");
    // Few cores are limited by how fast each can read, and finish together. Many share the memory's limit, and need
    // more tasks each to finish together.
    const int64_t threads = pool_.threads(), fewest_tasks = threads * std::min<int64_t>(threads, kTasksPerThread);
    while (unit_ > 1 && repeats_ * matrix.tiles() / unit_ < fewest_tasks) unit_ /= 2;
}

namespace {

// Where the tiles alone are too few to share out evenly, the tokens are cut finer than a kernel needs.
Split token_groups(const Context& context, const Matrix& matrix, int tokens) {
    constexpr int kFewestTokens = 12, kTasksPerThread = 8;
    const int wanted = ceil_div(kTasksPerThread * context.pool.threads(), int64_t{matrix.count} * matrix.tiles());
    return {tokens, std::max(split_tokens(tokens).parts, std::min(wanted, tokens / kFewestTokens))};
}

// One projection, cut into tasks: each is a run of one head's tiles, for some of the tokens.
class ProjectionTasks {
public:
    ProjectionTasks(const Context& context, const Projection& projection, int tokens)
        : projection_(projection),
          matrix_(*projection.matrix),
          multiply_(matmul_for(context, matrix_).multiply),
          tokens_(token_groups(context, matrix_, tokens)),
          runs_(context, matrix_, matrix_.count * tokens_.parts, tokens, kLongestRun) {}

    int64_t count(int node) const { return runs_.tasks(node); }

    void run(int node, int64_t task, const Encoded& encoded) const {
        const auto [head, tiles] = place(node, task);
        const auto [next_head, next_tiles] = place(node, runs_.after(node, task));
        const int first_token = tokens_.begin(task % tokens_.parts);
        const int tokens = tokens_.end(task % tokens_.parts) - first_token;
        const void* inputs[kMaxTileTokens];
        for (int t = 0; t < tokens; ++t) inputs[t] = encoded[int64_t{first_token + t} * matrix_.count + head];
        JobSums sums(tokens);
        for (int tile = tiles.begin, count; tile < tiles.end; tile += count) {
            count = sums.tiles(tile, tiles);
            const uint8_t* next = tile + count < tiles.end ? matrix_.tile(node, head, tile + count)
                                                           : matrix_.tile(node, next_head, next_tiles.begin);
            multiply_({matrix_.tile(node, head, tile), next, matrix_.cols, inputs, tokens, sums[0], sums.stride, count,
                       matrix_.tile_bytes});
            const int row = head * matrix_.rows + tile * kTileRows;
            const int rows = std::min(count * kTileRows, matrix_.rows - tile * kTileRows);
            const float* bias = projection_.bias;
            for (int t = 0; t < tokens; ++t) {
                float* y = projection_.out[first_token + t] + row;
                if (bias)
                    std::transform(sums[t], sums[t] + rows, bias + row, y, std::plus{});
                else
                    std::copy_n(sums[t], rows, y);
            }
        }
    }

private:
    static constexpr int kLongestRun = 32;  // tiles

    // A task's head and tiles. Tasks are numbered by head, then by run, then by group of tokens.
    std::pair<int, Range> place(int node, int64_t task) const {
        const int64_t run = task / tokens_.parts;
        return {run / runs_.count(node), runs_.run(node, run % runs_.count(node))};
    }

    const Projection projection_;
    const Matrix& matrix_;
    const decltype(Matmul::multiply) multiply_;
    const Split tokens_;
    const Runs runs_;
};

bool read_same_input(const Context& context, const Matrix& a, const Matrix& b) {
    return matmul_for(context, a).encoder == matmul_for(context, b).encoder && a.count == b.count &&
           a.input_range.scale == b.input_range.scale && a.input_range.offset == b.input_range.offset;
}

void run_as_one_job(Context& context, const std::vector<ProjectionTasks>& parts, const Encoded& encoded) {
    const auto count_on = [&](int node) {
        int64_t count = 0;
        for (const ProjectionTasks& part : parts) count += part.count(node);
        return count;
    };
    context.pool.for_each_on_nodes(count_on, [&](int node, int64_t task) {
        auto part = parts.begin();
        for (; task >= part->count(node); ++part) task -= part->count(node);
        part->run(node, task, encoded);
    });
}

}  // namespace

void linear(Context& context, const std::vector<Projection>& projections, Rows<const float> x) {
    for (const auto& [matrix, bias, out] : projections)
        require(x.cols == matrix->count * matrix->cols && out.has_shape(x.rows, matrix->count * matrix->rows),
                "the operands do not fit the matrix");
    if (x.rows == 0) return;
    std::vector<ProjectionTasks> parts;
    parts.reserve(projections.size());
    for (auto next = projections.begin(); next != projections.end(); parts.clear()) {
        const Matrix& first = *next->matrix;
        int64_t bytes = 0;
        for (; next != projections.end() && read_same_input(context, first, *next->matrix); ++next) {
            parts.emplace_back(context, *next, x.rows);
            bytes += next->matrix->bytes();
        }
        const Rows<const float> by_head{x.data, x.rows * first.count, first.cols};
        const Encoded encoded = encode_for(context, first, by_head, context.encoded[0]);
        context.pool.label(first.count > 1 ? "matmul by head" : "matmul", bytes);
        run_as_one_job(context, parts, encoded);
    }
}

void embed(Context& context, const Matrix& table, const int32_t* ids, Rows<float> out) {
    require(out.cols == table.cols, "the output has the wrong shape");
    for_each_row(context, out.rows, out.cols, [&](int64_t t) { table.dequantize_row(0, ids[t], out[t]); });
}

}  // namespace hm
