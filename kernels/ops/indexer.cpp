#include "ops/indexer.h"

#include <cstring>
#include <numeric>

namespace hm {
namespace {

constexpr int kMostQueries = 192;                // tokens times heads, that share one reading of the keys
constexpr int kSpanRows = 1024;                  // that one task scores
constexpr int64_t kScoresPerThread = 256 << 10;  // that are held at once, unless one block has more

// An integer that sorts as the score does. Among those, even NaN has a place.
int32_t sortable(float score) {
    int32_t bits;
    std::memcpy(&bits, &score, sizeof bits);
    return bits ^ ((bits >> 31) & INT32_MAX);
}

int32_t kth_largest(int32_t* values, int count, int k) {
    std::nth_element(values, values + k - 1, values + count, std::greater{});
    return values[k - 1];
}

// Writes the places of the k best scores, in rising order.
void top_k(const int32_t* scores, int count, int k, int32_t* best) {
    // The k-th largest of some groups' maxima is no more than the k-th largest score, and few scores reach it. Finding
    // it is one pass that vectorizes, which leaves little for the slow selection.
    thread_local std::vector<int32_t> values, candidates;
    const int groups = std::min(count, 4 * k);
    values.assign(scores, scores + groups);
    int32_t* maxima = values.data();
    for (int first = groups; first < count; first += groups)
        for (int i = 0, size = std::min(groups, count - first); i < size; ++i)
            maxima[i] = std::max(maxima[i], scores[first + i]);
    const int32_t bound = kth_largest(maxima, groups, k);
    values.clear();
    candidates.clear();
    for (int i = 0; i < count; ++i)
        if (scores[i] >= bound) {
            values.push_back(scores[i]);
            candidates.push_back(i);
        }
    const int32_t least = kth_largest(values.data(), values.size(), k);
    int ties = std::count(values.begin(), values.begin() + k, least);
    for (const int32_t i : candidates)
        if (scores[i] > least || (scores[i] == least && ties-- > 0)) *best++ = i;
}

// Neighbouring tokens of one sequence, whose heads are one call of the kernel.
struct Block {
    const Sequence* sequence;
    int first, tokens;
    int rows;        // that its last token can see
    int64_t scores;  // where its [tokens, rows] start
};

class Indexer {
public:
    Indexer(Context& context, const KvCache& cache, Rows<const float> queries, const float* weights, int budget,
            Rows<int32_t> chosen)
        : context_(context),
          cache_(cache),
          queries_(queries),
          weights_(weights),
          chosen_(chosen),
          budget_(budget),
          heads_(queries.cols / cache.key_dim) {}

    void run(const std::vector<Sequence>& sequences) {
        for (const Sequence& each : sequences)
            for (int first = 0, most = kMostQueries / heads_; first < each.tokens; first += most) {
                const int tokens = std::min(most, each.tokens - first);
                const int rows = rows_of(each, first + tokens - 1);
                blocks_.push_back({&each, first, tokens, rows > budget_ ? rows : 0, held_});
                held_ += int64_t{tokens} * blocks_.back().rows;
                if (held_ >= kScoresPerThread * context_.pool.threads()) finish_blocks();
            }
        finish_blocks();
    }

private:
    int rows_of(const Sequence& sequence, int token) const { return (sequence.position(token) + 1) / cache_.group; }

    void finish_blocks() {
        int32_t* scores = context_.floats.get<int32_t>(held_);
        std::vector<std::pair<const Block*, int>> spans, tokens;
        for (const Block& block : blocks_) {
            for (int first = 0; first < block.rows; first += kSpanRows) spans.emplace_back(&block, first);
            for (int token = 0; token < block.tokens; ++token) tokens.emplace_back(&block, token);
        }
        context_.pool.label("indexer's scan", spans.size() * kSpanRows * cache_.key_dim * cache_.level_bytes);
        context_.pool.for_each(spans.size(), [&](int64_t i) { score(*spans[i].first, spans[i].second, scores); });
        context_.pool.label("indexer's choice");
        context_.pool.for_each(tokens.size(), [&](int64_t i) { choose(*tokens[i].first, tokens[i].second, scores); });
        blocks_.clear();
        held_ = 0;
    }

    void score(const Block& block, int first_row, int32_t* scores) const {
        const int first_head = (block.sequence->start + block.first) * heads_, count = block.tokens * heads_;
        thread_local Scratch scratch;
        RoundedRow* queries = scratch.get<RoundedRow>(kMostQueries);
        for (int i = 0; i < count; ++i)
            cache_.round_query(queries_.data + int64_t{first_head + i} * cache_.key_dim, cache_.key_pieces[0],
                               queries[i]);
        for (int row = first_row; row < std::min(block.rows, first_row + kSpanRows); row += kPageSize) {
            CacheRows keys;
            keys.first = 0;
            keys.stop = std::min(kPageSize, block.rows - row);
            cache_.find_rows(block.sequence->pages, nullptr, row, 0, 0, keys);
            alignas(64) float products[kMostQueries][kPageSize];
            Ahead nothing{};
            cache_.kernels.score(keys, cache_.key_pieces[0], queries, count, false, products[0], nothing);
            for (int token = 0; token < block.tokens; ++token) {
                alignas(64) float sums[kPageSize] = {};
                for (int head = token * heads_; head < (token + 1) * heads_; ++head)
                    context_.isa.add_positive(sums, products[head], weights_ ? weights_[first_head + head] : 1,
                                              round_up(keys.stop, kTileRows));
                int32_t* own = scores + block.scores + int64_t{token} * block.rows + row;
                std::transform(sums, sums + keys.stop, own, sortable);
            }
        }
    }

    void choose(const Block& block, int token, const int32_t* scores) const {
        const Sequence& sequence = *block.sequence;
        const int rows = rows_of(sequence, block.first + token), group = cache_.group;
        int32_t* best = chosen_[sequence.start + block.first + token];
        int count = std::min(rows, budget_);
        if (rows > budget_)
            top_k(scores + block.scores + int64_t{token} * block.rows, rows, budget_, best);
        else
            std::iota(best, best + rows, 0);
        if (chosen_.cols > budget_) {
            count *= group;
            for (int i = count - 1; i >= 0; --i) best[i] = best[i / group] * group + i % group;
            for (int at = rows * group; at <= sequence.position(block.first + token); ++at) best[count++] = at;
        }
        std::fill(best + count, best + chosen_.cols, -1);
    }

    Context& context_;
    const KvCache& cache_;
    const Rows<const float> queries_;
    const float* const weights_;
    const Rows<int32_t> chosen_;
    const int budget_, heads_;
    std::vector<Block> blocks_;  // whose scores are held together
    int64_t held_ = 0;
};

}  // namespace

void choose_rows(Context& context, const KvCache& cache, const Sequences& sequences, Rows<const float> queries,
                 const float* weights, int budget, Rows<int32_t> chosen) {
    const int heads = queries.cols / cache.key_dim;
    require(cache.heads == 1 && cache.value_dim == 0 && cache.key_pieces.size() == 1 &&
                heads * cache.key_dim == queries.cols && 0 < heads && heads <= kMostQueries,
            "the index queries do not fit the cache");
    require(budget > 0 && chosen.rows == queries.rows &&
                (chosen.cols == budget || chosen.cols == (budget + 1) * cache.group - 1),
            "the choices do not fit the budget");
    Indexer(context, cache, queries, weights, budget, chosen).run(checked(sequences, queries.rows, cache));
}

}  // namespace hm
