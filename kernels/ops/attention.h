// Causal attention over a paged float16 cache: grouped-query, or multi-head latent (MLA) in its absorbed form.
#pragma once

#include "ops/kv_cache.h"

namespace hm {

// Sequence s owns query rows query_starts[s] to query_starts[s + 1], which are the last of its lengths[s] positions.
struct Sequences {
    const int32_t* query_starts;
    const int32_t* lengths;
    Rows<const int32_t> pages;  // [sequences, at least the longest one's pages]
};

// Each page is reduced on its own, and pages are merged as one fixed binary tree: 0 with 1, 2 with 3, then those two,
// and so on. So any aligned run of pages can be a task, and a query's result does not depend on its chunk, its batch or
// the threads. A sequence that goes on from the one before, as a draft's tokens do, shares its reads.
void attention(Context& context, const KvCache& cache, const Sequences& sequences, Rows<const float> queries,
               float scale, Rows<float> out);

}  // namespace hm
