// Causal grouped-query attention over a paged float16 cache.
#pragma once

#include "ops/context.h"

namespace hm {

// One layer's cache. Each (page, head) holds keys, then values, both as F16 tiles: a key tile is 16 positions by all
// dimensions, a value tile 16 dimensions by all positions. So both products of attention are the F16 matmul kernel.
class KvCache {
public:
    KvCache(int pages, int heads, int head_dim);

    Half* keys(int page, int head) const {
        return reinterpret_cast<Half*>(data_.get()) + (size_t{1} * page * heads + head) * 2 * kPageSize * head_dim;
    }
    Half* values(int page, int head) const { return keys(page, head) + kPageSize * head_dim; }

    const int pages, heads, head_dim;

private:
    std::shared_ptr<uint8_t> data_;  // untouched until used, so only pages in use are resident
};

// Sequence s owns query rows query_starts[s] to query_starts[s + 1], which are the last of its lengths[s] positions.
struct Sequences {
    const int32_t* query_starts;
    const int32_t* lengths;
    Rows<const int32_t> pages;  // [sequences, at least the longest one's pages]
};

// Stores row t at slots[t] = page * kPageSize + offset.
void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots);

// Each page is reduced on its own and the pages are merged in order, so a query's result does not depend on its chunk,
// its batch or the threads.
void attention(Context& context, const KvCache& cache, const Sequences& sequences, Rows<const float> queries,
               float scale, Rows<float> out);

}  // namespace hm
