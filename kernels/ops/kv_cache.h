// One layer's paged KV cache, in F16 tiles, so that both products of attention are the F16 matmul kernel. A key tile is
// 16 positions by all dimensions; a value tile is 16 dimensions by all of a page's positions.
//
// Each (page, head) holds key tiles and then value tiles. A latent cache, whose values are the start of its keys, holds
// each key once, in value tiles, and attention transposes them as it goes. An indexer's cache has no values.
//
// A pooled cache has one row for each `group` tokens, and so fewer rows in a page.
#pragma once

#include "ops/context.h"

namespace hm {

constexpr int kMaxHeadDim = 1024;

class KvCache {
public:
    // All of it is resident at once, so that a lack of memory shows at start and not hours later.
    KvCache(Context& context, int pages, int heads, int key_dim, int value_dim, bool is_latent, int group = 1);

    Half* keys(int page, int head) const {
        const size_t place = stripe(page, head) / nodes() * kStripePages + page % kStripePages;
        return reinterpret_cast<Half*>(shards_[node_of(page, head)].get() + place * head_bytes());
    }
    Half* values(int page, int head) const { return keys(page, head) + (is_latent ? 0 : page_rows * key_dim); }
    size_t head_bytes() const { return sizeof(Half) * page_rows * (is_latent ? key_dim : key_dim + value_dim); }
    size_t page_bytes() const { return heads * head_bytes(); }
    // Where one row starts. Its key's values are kTileRows apart, and its value's runs of kTileRows are a tile apart.
    Half* key(int page, int head, int row) const {
        return keys(page, head) + row / kTileRows * kTileRows * key_dim + row % kTileRows;
    }
    Half* value(int page, int head, int row) const { return values(page, head) + row * kTileRows; }
    int stored_value_dim() const { return is_latent ? key_dim : value_dim; }

    int nodes() const { return shards_.size(); }
    int node_of(int page, int head) const { return stripe(page, head) % nodes(); }

    // A page's heads, one after another.
    void read_page(int page, uint8_t* out) const;
    void write_page(int page, const uint8_t* data) const;

    const int pages, heads, key_dim, value_dim, group, page_rows;
    const bool is_latent;

private:
    // A stripe is one head of a few pages in a row, and stripes are dealt to the nodes in turn. A sequence's pages are
    // mostly in a row too, so a task of attention finds its pages on one node, and a long context is spread over all.
    static constexpr int kStripePages = 8;

    size_t stripe(int page, int head) const { return size_t{1} * (page / kStripePages) * heads + head; }

    std::vector<std::shared_ptr<uint8_t>> shards_;  // one a node
};

// Stores row t at slots[t] = page * kPageSize + offset. A cache without values of its own ignores `values`. A pooled
// one takes only the row of each group's last token.
void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots);

}  // namespace hm
