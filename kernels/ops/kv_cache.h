// One layer's paged KV cache. A token's row has up to two parts, and each is integer levels times one float unit.
//
//                       part 0               part 1
//   keys and values     the key              the value
//   a latent cache      the value, which is  the rest of the key, which may be far larger or smaller
//                       the key's start
//   an indexer's        the key
//
// Each (page, head) holds the levels of its rows' first parts, then those of their second parts, and then the units.
// A pooled cache has one row for each `group` tokens, and so fewer rows in a page.
//
// Levels have 16 bits or 8. With 8, each part is first turned by a Hadamard matrix, which spreads an outlier over its
// neighbours. Queries are turned alike, so their scores stay the same, and attention turns its result back.
#pragma once

#include <array>

#include "ops/context.h"

namespace hm {

constexpr int kMaxHeadDim = 1024;
constexpr int kLargestHadamard = 128;

class KvCache {
public:
    // All of it is resident at once, so that a lack of memory shows at start and not hours later.
    KvCache(Context& context, int pages, int heads, int key_dim, int value_dim, bool is_latent, int group = 1,
            int bits = 16);

    uint8_t* levels(int page, int head, int part, int row = 0) const {
        return start(page, head) + level_bytes * (size_t{1} * part * page_rows * widths[0] + row * widths[part]);
    }
    float* units(int page, int head, int part) const {
        return reinterpret_cast<float*>(start(page, head) + page_rows * row_bytes()) + part * page_rows;
    }
    size_t head_bytes() const { return page_rows * (row_bytes() + parts() * sizeof(float)); }
    size_t page_bytes() const { return heads * head_bytes(); }

    int parts() const { return widths[1] ? 2 : 1; }
    int key_parts() const { return is_latent ? parts() : 1; }
    int value_part() const { return is_latent ? 0 : 1; }

    // Turns some of a part's values as the cache holds them, or turns them back. `count` is whole Hadamard blocks.
    void turn(int part, float* x, int count) const;
    // Rounds the piece of a query that meets that piece of the keys.
    void round_query(const float* query, KeyPiece piece, RoundedRow& out) const;
    // Points `out` at one part of some rows of a sequence, up to the position `out.stop`. Position i is the sequence's
    // row `chosen[first_row + i]`, or without `chosen` its row `first_row + i`.
    void find_rows(const int32_t* table, const int32_t* chosen, int first_row, int head, int part,
                   CacheRows& out) const;

    int nodes() const { return shards_.size(); }
    int node_of(int page, int head) const { return stripe(page, head) % nodes(); }

    // A page's heads, one after another.
    void read_page(int page, uint8_t* out) const;
    void write_page(int page, const uint8_t* data) const;

    const int pages, heads, key_dim, value_dim, group, page_rows, level_bytes;
    const bool is_latent;
    const std::array<int, 2> widths;  // of the parts
    const AttentionKernels& kernels;
    std::vector<KeyPiece> key_pieces;

private:
    // A stripe is one head of a few pages in a row, and stripes are dealt to the nodes in turn. A sequence's pages are
    // mostly in a row too, so a task of attention finds its pages on one node, and a long context is spread over all.
    static constexpr int kStripePages = 8;

    size_t stripe(int page, int head) const { return size_t{1} * (page / kStripePages) * heads + head; }
    size_t row_bytes() const { return level_bytes * (widths[0] + widths[1]); }
    uint8_t* start(int page, int head) const {
        const size_t place = stripe(page, head) / nodes() * kStripePages + page % kStripePages;
        return shards_[node_of(page, head)].get() + place * head_bytes();
    }

    const Isa& isa_;
    std::vector<std::shared_ptr<uint8_t>> shards_;  // one a node
};

// Stores row t at slots[t] = page * kPageSize + offset. A cache without values of its own ignores `values`. A pooled
// one takes only the row of each group's last token.
void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots);

}  // namespace hm
