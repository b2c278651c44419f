// Causal attention over a paged float16 cache: grouped-query, or multi-head latent (MLA) in its absorbed form.
#pragma once

#include "ops/context.h"

namespace hm {

constexpr int kMaxHeadDim = 1024;

// One layer's cache, in F16 tiles, so that both products of attention are the F16 matmul kernel. A key tile is 16
// positions by all dimensions; a value tile is 16 dimensions by all of a page's positions.
//
// Each (page, head) holds key tiles and then value tiles. A latent cache, whose values are the start of its keys, holds
// each key once, in value tiles, and attention transposes them as it goes.
class KvCache {
public:
    KvCache(int pages, int heads, int key_dim, int value_dim, bool is_latent);

    Half* keys(int page, int head) const {
        return reinterpret_cast<Half*>(data_.get()) + (size_t{1} * page * heads + head) * kPageSize * width();
    }
    size_t page_bytes() const { return sizeof(Half) * heads * kPageSize * width(); }  // from keys(page, 0) on
    Half* values(int page, int head) const { return keys(page, head) + (is_latent ? 0 : kPageSize * key_dim); }

    const int pages, heads, key_dim, value_dim;
    const bool is_latent;

private:
    int width() const { return is_latent ? key_dim : key_dim + value_dim; }

    std::shared_ptr<uint8_t> data_;  // untouched until used, so only pages in use are resident
};

// Sequence s owns query rows query_starts[s] to query_starts[s + 1], which are the last of its lengths[s] positions.
struct Sequences {
    const int32_t* query_starts;
    const int32_t* lengths;
    Rows<const int32_t> pages;  // [sequences, at least the longest one's pages]
};

// Stores row t at slots[t] = page * kPageSize + offset. A latent cache ignores `values`.
void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots);

// Each page is reduced on its own and the pages are merged in order, so a query's result does not depend on its chunk,
// its batch or the threads. A sequence that goes on from the one before, as a draft's tokens do, shares its reads.
void attention(Context& context, const KvCache& cache, const Sequences& sequences, Rows<const float> queries,
               float scale, Rows<float> out);

}  // namespace hm
