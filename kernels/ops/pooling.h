// Pooling, which makes one row of each group of neighbouring tokens.
#pragma once

#include "ops/sequences.h"

namespace hm {

// `cache` has each token's own row. The last token of a group gets the group's pooled row, and the others get zeros.
//
// Without `biases`, that is the mean. With them, a token's row is two heads: values, and a gate for each value. Each
// column is then weighted by the softmax, over the tokens, of its gates plus `biases`, which are [tokens, columns].
//
// If `biases` has rows for two groups, the group before takes part too, where there is one. Heads are then twice as
// wide as `out`: that group gives their first halves, and the token's own their second.
void pool_groups(Context& context, const KvCache& cache, const Sequences& sequences, int group,
                 Rows<const float> biases, Rows<float> out);

}  // namespace hm
