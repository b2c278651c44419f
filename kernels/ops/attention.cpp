#include "ops/attention.h"

#include <cmath>
#include <cstring>

#include "ops/linear.h"

namespace hm {
namespace {

constexpr int kBlockRows = 48;  // whole groups of the kernel's 6 tokens, whose scores still fit in L1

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

// Query rows `start` to `start + tokens`, which are the last of `length` positions.
struct Sequence {
    int start, tokens, length;
    const int32_t* pages;
};

// Checks the sequences, and joins each that continues the one before it, so that they share their reads of the cache.
std::vector<Sequence> joined(const Sequences& given, int rows, int cache_pages) {
    std::vector<Sequence> sequences;
    for (int s = 0; s < given.pages.rows; ++s) {
        const int start = given.query_starts[s];
        Sequence own{start, given.query_starts[s + 1] - start, given.lengths[s], given.pages[s]};
        const int pages = ceil_div(own.length, kPageSize);
        require(start >= 0 && own.tokens > 0 && own.tokens <= own.length && start + own.tokens <= rows &&
                    pages <= given.pages.cols,
                "a sequence's lengths are out of range");
        for (int page = 0; page < pages; ++page)
            require(own.pages[page] >= 0 && own.pages[page] < cache_pages, "a page is out of range");
        if (s > 0 && sequences.back().length == own.length - own.tokens &&
            std::equal(own.pages, own.pages + pages, sequences.back().pages)) {
            own.start = sequences.back().start;
            own.tokens += sequences.back().tokens;
            sequences.pop_back();
        }
        sequences.push_back(own);
    }
    return sequences;
}

// Query rows that share a KV head: (token, head within the group) pairs of one sequence, numbered token-major.
struct Block {
    int sequence, head, first, rows;
    int pages;        // that its last row sees
    int64_t partial;  // the number of its first row's first page among all blocks' rows and pages
};

// The unnormalised result of some rows over one page.
struct Partial {
    ScoreStats* stats;
    float* values;  // [rows, value_dim]
};

class Attention {
public:
    Attention(const Isa& isa, const KvCache& cache, const Sequences& sequences, Rows<const float> queries, float scale,
              Rows<float> out)
        : isa_(isa),
          cache_(cache),
          sequences_(joined(sequences, queries.rows, cache.pages)),
          queries_(queries),
          out_(out),
          scale_(scale),
          dim_(cache.value_dim),
          group_(queries.cols / cache.key_dim / cache.heads) {}

    std::vector<Block> blocks() const {
        std::vector<Block> blocks;
        int64_t partials = 0;
        for (int s = 0; s < static_cast<int>(sequences_.size()); ++s) {
            const int tokens = sequences_[s].tokens;
            for (int head = 0; head < cache_.heads; ++head)
                // Last rows first: they see the most, and the job should end on short tasks.
                for (int first = (tokens * group_ - 1) / kBlockRows * kBlockRows; first >= 0; first -= kBlockRows) {
                    Block block{s, head, first, std::min(kBlockRows, tokens * group_ - first), 0, partials};
                    block.pages = position(block, block.rows - 1) / kPageSize + 1;
                    partials += int64_t{block.pages} * block.rows;
                    blocks.push_back(block);
                }
        }
        return blocks;
    }

    void reduce_page(const Block& block, int page, Partial out) const {
        const auto multiply = isa_.matmuls[static_cast<int>(Type::F16)].multiply;
        const int32_t* table = sequences_[block.sequence].pages;
        const auto* keys = reinterpret_cast<const uint8_t*>(cache_.keys(table[page], block.head));
        const auto* values = reinterpret_cast<const uint8_t*>(cache_.values(table[page], block.head));
        const auto* next_keys =
            reinterpret_cast<const uint8_t*>(cache_.keys(table[std::min(page + 1, block.pages - 1)], block.head));
        const int most = visible(block, block.rows - 1, page);

        alignas(64) float scores[kBlockRows][kPageSize];
        const void* inputs[kBlockRows];
        for (int row = 0; row < block.rows; ++row) inputs[row] = queries_.data + offset(block, row, cache_.key_dim);
        for (int at = 0; at < most; at += kTileRows) {
            const uint8_t* tile = keys + sizeof(Half) * at * cache_.key_dim;
            alignas(64) Half transposed[kMaxHeadDim * kTileRows];
            if (cache_.is_latent) {
                to_key_tile(cache_.values(table[page], block.head) + at * kTileRows, cache_.key_dim, transposed);
                tile = reinterpret_cast<const uint8_t*>(transposed);
            }
            multiply({tile, values + sizeof(Half) * at * dim_, cache_.key_dim, inputs, block.rows, scores[0] + at,
                      kPageSize});
        }
        for (int row = 0; row < block.rows; ++row) {
            inputs[row] = scores[row];
            if (const int seen = visible(block, row, page); seen > 0)
                out.stats[row] = isa_.exp_scores(scores[row], seen, scale_);
            else
                std::fill_n(scores[row], kPageSize, 0.f);
        }
        // Positions that a row cannot see weigh exactly 0, which leaves its sums as a shorter loop would.
        for (int at = 0; at < dim_; at += kTileRows) {
            const size_t bytes = sizeof(Half) * at * kPageSize;
            multiply({values + bytes, next_keys + bytes, most, inputs, block.rows, out.values + at, dim_});
        }
    }

    // Merges what partial_of(page) returns, page by page, into the block's output rows.
    template <class PartialOf>
    void merge(const Block& block, PartialOf partial_of) const {
        ScoreStats totals[kBlockRows];
        for (int page = 0; page < block.pages; ++page) {
            const Partial partial = partial_of(page);
            for (int row = 0; row < block.rows; ++row) {
                float* sum = out_.data + offset(block, row, dim_);
                const float* values = partial.values + row * dim_;
                if (page == 0) {
                    totals[row] = partial.stats[row];
                    std::copy_n(values, dim_, sum);
                } else if (visible(block, row, page) > 0) {
                    const ScoreStats old = totals[row], fresh = partial.stats[row];
                    const float ratio = std::exp(-std::fabs(old.max - fresh.max));
                    // Online softmax: whichever side has the smaller maximum is scaled down.
                    const float keep = fresh.max > old.max ? ratio : 1;
                    const float weight = fresh.max > old.max ? 1 : ratio;
                    totals[row] = {std::max(old.max, fresh.max), old.sum * keep + fresh.sum * weight};
                    isa_.blend(sum, keep, values, weight, dim_);
                }
            }
        }
        for (int row = 0; row < block.rows; ++row) {
            float* sum = out_.data + offset(block, row, dim_);
            const float share = 1 / totals[row].sum;
            for (int i = 0; i < dim_; ++i) sum[i] *= share;
        }
    }

private:
    int token(const Block& block, int row) const {
        return sequences_[block.sequence].start + (block.first + row) / group_;
    }
    int position(const Block& block, int row) const {
        const Sequence& own = sequences_[block.sequence];
        return own.length - (own.start + own.tokens - token(block, row));
    }
    int visible(const Block& block, int row, int page) const {
        return std::min(kPageSize, position(block, row) + 1 - page * kPageSize);
    }
    // Where a row starts in an array of [tokens, heads, dim].
    size_t offset(const Block& block, int row, int dim) const {
        const size_t kv_head = size_t{1} * token(block, row) * cache_.heads + block.head;
        return (kv_head * group_ + (block.first + row) % group_) * dim;
    }

    const Isa& isa_;
    const KvCache& cache_;
    const std::vector<Sequence> sequences_;
    const Rows<const float> queries_;
    const Rows<float> out_;
    const float scale_;
    const int dim_, group_;
};

}  // namespace

KvCache::KvCache(int page_count, int head_count, int key_size, int value_size, bool latent)
    : pages(page_count), heads(head_count), key_dim(key_size), value_dim(value_size), is_latent(latent) {
    require(pages > 0 && heads > 0, "a KV cache cannot be empty");
    require(key_dim % kTileRows == 0 && value_dim % kTileRows == 0 && 0 < value_dim && value_dim <= key_dim &&
                key_dim <= kMaxHeadDim,
            "a head's size must be a multiple of 16, up to 1024");
    data_ = map_huge_pages(pages * page_bytes());
}

void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots) {
    if (cache.is_latent) values = keys;
    const int key_dim = cache.key_dim, value_dim = cache.is_latent ? key_dim : cache.value_dim;
    require(keys.cols == cache.heads * key_dim && values.has_shape(keys.rows, cache.heads * value_dim),
            "keys and values do not fit the cache");
    for_each_row(context, keys.rows, keys.cols, [&](int64_t t) {
        const int page = slots[t] / kPageSize, at = slots[t] % kPageSize;
        require(slots[t] >= 0 && page < cache.pages, "a slot is out of range");
        for (int head = 0; head < cache.heads; ++head) {
            for (int i = 0; i < value_dim; i += kTileRows)
                context.isa.to_halves(values[t] + head * value_dim + i, kTileRows,
                                      cache.values(page, head) + i * kPageSize + at * kTileRows);
            if (cache.is_latent) continue;
            Half key[kMaxHeadDim];
            context.isa.to_halves(keys[t] + head * key_dim, key_dim, key);
            Half* lane = cache.keys(page, head) + at / kTileRows * kTileRows * key_dim + at % kTileRows;
            for (int i = 0; i < key_dim; ++i) lane[i * kTileRows] = key[i];
        }
    });
}

void attention(Context& context, const KvCache& cache, const Sequences& sequences, Rows<const float> queries,
               float scale, Rows<float> out) {
    const int dim = cache.value_dim, heads = queries.cols / cache.key_dim;
    require(heads > 0 && queries.cols % (cache.heads * cache.key_dim) == 0 && out.has_shape(queries.rows, heads * dim),
            "the queries do not fit the cache");
    require(scale > 0, "the attention scale must be positive");
    const Attention work(context.isa, cache, sequences, queries, scale, out);
    const std::vector<Block> blocks = work.blocks();
    const int64_t count = blocks.size(), wanted = 4 * context.pool.threads();
    if (count == 0) return;

    if (count >= wanted)
        return context.pool.for_each(count, [&](int64_t task) {
            thread_local Scratch scratch;
            ScoreStats stats[kBlockRows];
            const Partial partial{stats, scratch.get<float>(kBlockRows * dim)};
            work.merge(blocks[task], [&](int page) {
                work.reduce_page(blocks[task], page, partial);
                return partial;
            });
        });

    // Too few blocks to keep the threads busy: share out each one's pages, keep every page's result, and merge after.
    const size_t partials = blocks.back().partial + int64_t{blocks.back().pages} * blocks.back().rows;
    auto* stats = context.encoded[0].get<ScoreStats>(partials);
    auto* values = context.floats.get<float>(partials * dim);
    const auto kept = [&](const Block& block, int page) {
        const int64_t at = block.partial + int64_t{page} * block.rows;
        return Partial{stats + at, values + at * dim};
    };
    const int parts = ceil_div(wanted, count);
    context.pool.for_each(count * parts, [&](int64_t task) {
        const Block& block = blocks[task / parts];
        const Split pages{block.pages, parts};
        for (int page = pages.begin(task % parts); page < pages.end(task % parts); ++page)
            work.reduce_page(block, page, kept(block, page));
    });
    context.pool.for_each(
        count, [&](int64_t task) { work.merge(blocks[task], [&](int page) { return kept(blocks[task], page); }); });
}

}  // namespace hm
