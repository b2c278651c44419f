#include "ops/attention.h"

#include <cmath>
#include <cstring>

#include "ops/attention_tasks.h"

namespace hm {
namespace {

constexpr int kMergedValues = 128;  // of a row, in one task of the final merge
constexpr float kNoScore = -1e30f;  // the largest of none

// Gathers 16 positions from value tiles into one key tile, eight by eight: three perfect shuffles make a transpose.
void to_key_tile(const Half* positions, int dims, Half* tile) {
    using Eight = Half __attribute__((vector_size(16)));
    for (int dim = 0; dim < dims; dim += 8)
        for (int at = 0; at < kTileRows; at += 8) {
            const Half* source = positions + dim / kTileRows * kTileRows * kPageSize + at * kTileRows + dim % kTileRows;
            Eight rows[8], mixed[8];
            for (int i = 0; i < 8; ++i) std::memcpy(&rows[i], source + i * kTileRows, sizeof(Eight));
            for (int round = 0; round < 3; ++round) {
                for (int i = 0; i < 4; ++i) {
                    const Eight a = rows[i], b = rows[i + 4];
                    mixed[2 * i] = Eight{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
                    mixed[2 * i + 1] = Eight{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
                }
                for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
            }
            for (int i = 0; i < 8; ++i) std::memcpy(tile + (dim + i) * kTileRows + at, &rows[i], sizeof(Eight));
        }
}

// Each token that sees other rows than a plain sequence's becomes a sequence of its own, as long as those rows are
// many.
std::vector<Sequence> by_reach(const std::vector<Sequence>& sequences, const KvCache& cache,
                               Rows<const int32_t> chosen) {
    std::vector<Sequence> parts;
    for (const Sequence& each : sequences) {
        const size_t first_part = parts.size();
        for (int token = 0; token < each.tokens; ++token) {
            const int available = (each.position(token) + 1) / cache.group;
            Sequence own{each.start + token, 1, available, each.pages};
            if (chosen.data) {
                const int32_t* rows = chosen[own.start];
                own.length = std::partition_point(rows, rows + chosen.cols, [](int row) { return row >= 0; }) - rows;
                require(own.length <= available && (!own.length || rows[own.length - 1] < available),
                        "a chosen row is out of range");
                if (own.length < available) own.chosen = rows;
            }
            const bool goes_on = parts.size() > first_part && cache.group == 1 && !own.chosen && !parts.back().chosen;
            if (goes_on) {
                ++parts.back().tokens;
                ++parts.back().length;
            } else if (own.length) {
                parts.push_back(own);
            }
        }
    }
    return parts;
}

// The unnormalised result of some rows over some pages.
struct Partial {
    ScoreStats* stats;
    float* values;  // [rows, dim]
    int dim;

    Partial from(int64_t row) const { return {stats + row, values + row * dim, dim}; }
};

class Attention {
public:
    Attention(Context& context, const KvCache& cache, int64_t partial_rows, Rows<const float> queries, float scale,
              Rows<float> out, float* logs)
        : isa_(context.isa),
          cache_(cache),
          queries_(queries),
          out_(out),
          logs_(logs),
          scale_(scale),
          dim_(cache.value_dim),
          kept_{context.encoded[0].get<ScoreStats>(partial_rows), context.floats.get<float>(partial_rows * dim_),
                dim_} {}

    // The tree is evaluated on a stack, as a binary counter carries: two results of equal spans are merged at once.
    void run(const AttentionTask& task) const {
        const Block& block = *task.block;
        int most_depth = 1;
        while (task.pages >> most_depth) ++most_depth;
        thread_local Scratch stats, values;
        const int rows = (most_depth + 1) * block.rows;
        const Partial stack{stats.get<ScoreStats>(rows), values.get<float>(size_t{1} * rows * dim_), dim_};
        const auto level = [&](int depth) {
            return depth == 0 && block.span ? kept(block, task.first_page / block.span)
                                            : stack.from(depth * block.rows);
        };
        int first_pages[32], depth = 0;
        for (int done = 1; done <= task.pages; ++done) {
            first_pages[depth] = task.first_page + done - 1;
            reduce_page(block, first_pages[depth], level(depth));
            ++depth;
            for (int carry = done; depth > 1 && (carry % 2 == 0 || done == task.pages || block.window); carry /= 2) {
                --depth;
                for (int row = 0; row < block.rows; ++row)
                    if (visible(block, row, first_pages[depth]) > 0)
                        merge(level(depth - 1).from(row), level(depth).from(row));
            }
        }
        if (!block.span)
            for (int row = 0; row < block.rows; ++row) finish(block, row, stack.from(row));
    }

    // For a block that was cut: the rest of the tree, over its tasks' results. It takes a piece of one row's values,
    // and works on a copy of the statistics, which the other pieces need too.
    void merge_tasks(const Block& block, int row, int piece) const {
        const int tasks = ceil_div(block.pages_seen(row), block.span), first = piece * kMergedValues;
        thread_local Scratch scratch;
        ScoreStats* stats = scratch.get<ScoreStats>(tasks);
        for (int task = 0; task < tasks; ++task) stats[task] = kept(block, task).stats[row];
        const auto of = [&](int task) {
            return Partial{stats + task, kept(block, task).from(row).values + first,
                           std::min(kMergedValues, dim_ - first)};
        };
        for (int apart = 1; apart < tasks; apart *= 2)
            for (int left = 0; left + apart < tasks; left += 2 * apart) merge(of(left), of(left + apart));
        finish(block, row, of(0), first);
    }

private:
    Partial kept(const Block& block, int task) const { return kept_.from(block.partial + int64_t{task} * block.rows); }

    // Copies one page's worth of a sequence's rows to this thread's scratch, laid out as a cache of single tokens is.
    const Half* gathered(const Block& block, int page) const {
        const Sequence& sequence = *block.sequence;
        const int key_dim = cache_.is_latent ? 0 : cache_.key_dim, value_dim = cache_.stored_value_dim();
        thread_local Scratch scratch;
        Half* keys = scratch.get<Half>(kPageSize * (key_dim + value_dim));
        Half* values = keys + kPageSize * key_dim;
        const int count = visible(block, 0, page), page_rows = cache_.page_rows;
        const auto row_of = [&](int at) {
            return sequence.chosen ? sequence.chosen[page * kPageSize + at] : page * kPageSize + at;
        };
        for (int at = 0, run = 1; at < count; at += run) {
            const int row = row_of(at), source = sequence.pages[row / page_rows];
            // Rows are often chosen in fours, whose keys lie side by side.
            const bool is_four = key_dim && at % 4 == 0 && row % 4 == 0 && at + 4 <= count && row_of(at + 3) == row + 3;
            run = is_four ? 4 : 1;
            const Half* key = cache_.key(source, block.head, row % page_rows);
            const Half* value = cache_.value(source, block.head, row % page_rows);
            Half* lane = keys + at / kTileRows * kTileRows * key_dim + at % kTileRows;
            const auto copy = [&](auto rows) {
                for (int i = 0; i < key_dim; ++i)
                    std::memcpy(lane + i * kTileRows, key + i * kTileRows, rows * sizeof(Half));
                for (int i = 0; i < value_dim; i += kTileRows)
                    std::memcpy(values + i * kPageSize + at * kTileRows, value + i * page_rows,
                                rows * kTileRows * sizeof(Half));
            };
            is_four ? copy(std::integral_constant<int, 4>{}) : copy(std::integral_constant<int, 1>{});
        }
        return keys;
    }

    void reduce_page(const Block& block, int page, Partial out) const {
        const auto multiply = isa_.matmuls[static_cast<int>(Type::F16)].multiply;
        const int32_t* table = block.sequence->pages;
        const bool is_gathered = block.sequence->chosen || cache_.group > 1;
        const Half* own = is_gathered ? gathered(block, page) : cache_.keys(table[page], block.head);
        const Half* next = is_gathered ? own : cache_.keys(table[std::min(page + 1, block.pages() - 1)], block.head);
        const auto* keys = reinterpret_cast<const uint8_t*>(own);
        const auto* values = keys + (cache_.is_latent ? 0 : sizeof(Half) * kPageSize * cache_.key_dim);
        const auto* next_keys = reinterpret_cast<const uint8_t*>(next);
        const int most = visible(block, block.rows - 1, page);

        alignas(64) float scores[kBlockRows][kPageSize];
        const void* inputs[kBlockRows];
        for (int row = 0; row < block.rows; ++row) inputs[row] = queries_.data + offset(block, row, cache_.key_dim);
        const int least = std::max(0, block.first_seen(0) - page * kPageSize);
        for (int at = least / kTileRows * kTileRows; at < most; at += kTileRows) {
            const uint8_t* tile = keys + sizeof(Half) * at * cache_.key_dim;
            alignas(64) Half transposed[kMaxHeadDim * kTileRows];
            if (cache_.is_latent) {
                to_key_tile(own + at * kTileRows, cache_.key_dim, transposed);
                tile = reinterpret_cast<const uint8_t*>(transposed);
            }
            multiply({tile, values + sizeof(Half) * at * dim_, cache_.key_dim, inputs, block.rows, scores[0] + at,
                      kPageSize});
        }
        for (int row = 0; row < block.rows; ++row) {
            inputs[row] = scores[row];
            const int seen = visible(block, row, page), passed = block.first_seen(row) - page * kPageSize;
            const bool sees_any = seen > std::max(passed, 0);
            std::fill_n(scores[row], std::min(passed, kPageSize), -INFINITY);
            out.stats[row] = sees_any ? isa_.exp_scores(scores[row], seen, scale_) : ScoreStats{kNoScore, 0};
            std::fill_n(scores[row], sees_any ? passed : kPageSize, 0.f);
        }
        // Positions that a row cannot see weigh exactly 0, which leaves its sums as a shorter loop would.
        for (int at = 0; at < dim_; at += kTileRows) {
            const size_t bytes = sizeof(Half) * at * kPageSize;
            multiply({values + bytes, next_keys + bytes, most, inputs, block.rows, out.values + at, dim_});
        }
    }

    // One row. Online softmax: whichever side has the smaller maximum is scaled down.
    void merge(Partial into, Partial other) const {
        const ScoreStats old = *into.stats, fresh = *other.stats;
        const float ratio = std::exp(-std::fabs(old.max - fresh.max));
        const float keep = fresh.max > old.max ? ratio : 1;
        const float weight = fresh.max > old.max ? 1 : ratio;
        *into.stats = {std::max(old.max, fresh.max), old.sum * keep + fresh.sum * weight};
        isa_.blend(into.values, keep, other.values, weight, into.dim);
    }

    void finish(const Block& block, int row, Partial total, int first = 0) const {
        const float share = 1 / total.stats->sum;
        std::transform(total.values, total.values + total.dim, out_.data + offset(block, row, dim_) + first,
                       [share](float value) { return value * share; });
        if (logs_ && first == 0) logs_[offset(block, row, 1)] = total.stats->max + std::log(total.stats->sum);
    }

    int visible(const Block& block, int row, int page) const {
        return std::min(kPageSize, block.position(row) + 1 - page * kPageSize);
    }
    // Where a row starts in an array of [tokens, heads, dim].
    size_t offset(const Block& block, int row, int dim) const {
        const size_t kv_head = size_t{1} * block.token(row) * cache_.heads + block.head;
        return (kv_head * block.group + (block.first + row) % block.group) * dim;
    }

    const Isa& isa_;
    const KvCache& cache_;
    const Rows<const float> queries_;
    const Rows<float> out_;
    float* const logs_;
    const float scale_;
    const int dim_;
    const Partial kept_;  // the results of the tasks of blocks that are cut
};

}  // namespace

void attention(Context& context, const KvCache& cache, const Sequences& given, const Reach& reach,
               Rows<const float> queries, float scale, Rows<float> out, float* logs) {
    const int dim = cache.value_dim, heads = queries.cols / cache.key_dim;
    require(heads > 0 && dim > 0 && queries.cols % (cache.heads * cache.key_dim) == 0 &&
                out.has_shape(queries.rows, heads * dim),
            "the queries do not fit the cache");
    require(scale > 0, "the attention scale must be positive");
    require(cache.nodes() == context.pool.nodes(), "the cache belongs to another pool");
    std::vector<Sequence> sequences = checked(given, queries.rows, cache);
    if (reach.chosen.data || cache.group > 1) {
        require(!reach.window && (!reach.chosen.data || reach.chosen.rows == queries.rows), "the reach does not fit");
        sequences = by_reach(sequences, cache, reach.chosen);
    }
    if (cache.group > 1) {  // a token within the first group sees nothing
        for_each_row(context, out.rows, out.cols, [&](int64_t t) { std::fill_n(out[t], out.cols, 0.f); });
        if (logs) std::fill_n(logs, queries.rows * heads, kNoScore);
    }
    const AttentionTasks tasks(context.pool, cache, sequences, heads / cache.heads, reach.window);
    const Attention work(context, cache, tasks.partial_rows, queries, scale, out, logs);
    int64_t pages = 0;
    for (const Sequence& each : sequences)
        pages += ceil_div(reach.window ? std::min(each.length, reach.window + each.tokens) : each.length, kPageSize);

    context.pool.label("attention", pages * cache.page_bytes() * cache.group);
    context.pool.for_each_on_nodes([&](int node) { return tasks.by_node[node].size(); },
                                   [&](int node, int64_t task) { work.run(tasks.by_node[node][task]); });
    if (const int64_t rows = tasks.cut_rows.size()) {
        context.pool.label("attention's merge");
        const int pieces = ceil_div(dim, kMergedValues);
        for_each_row(context, rows * pieces, tasks.partial_rows / rows * dim / pieces, [&](int64_t piece) {
            const auto [block, row] = tasks.cut_rows[piece / pieces];
            work.merge_tasks(*block, row, piece % pieces);
        });
    }
}

void merge_attention(Context& context, const std::vector<Rows<const float>>& results,
                     const std::vector<Rows<const float>>& logs, const float* sinks, Rows<float> out) {
    require(!logs.empty() && logs.size() == results.size() && logs[0].cols > 0, "each result needs its logarithms");
    const int heads = logs[0].cols, dim = out.cols / heads;
    for (size_t i = 0; i < logs.size(); ++i)
        require(results[i].has_shape(out.rows, heads * dim) && logs[i].has_shape(out.rows, heads) && dim % 16 == 0,
                "the results do not fit together");
    for_each_row(context, int64_t{out.rows} * heads, dim, [&](int64_t head) {
        const float sink = sinks[head % heads];
        float top = sink;
        for (const auto& each : logs) top = std::max(top, each.data[head]);
        float sum = std::exp(sink - top);
        for (const auto& each : logs) sum += std::exp(each.data[head] - top);
        float* merged = out.data + head * dim;
        std::fill_n(merged, dim, 0.f);
        for (size_t i = 0; i < logs.size(); ++i)
            context.isa.blend(merged, 1, results[i].data + head * dim, std::exp(logs[i].data[head] - top) / sum, dim);
    });
}

}  // namespace hm
