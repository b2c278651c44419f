// Choosing each token's experts.
#pragma once

#include "ops/context.h"

namespace hm {

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

struct RouteRule {
    Scoring scoring = Scoring::softmax;
    // Experts form `groups` equal groups, of which a token may use `kept_groups`: those whose best `group_votes` (1 or
    // 2) scores add up to the most.
    int groups = 1, kept_groups = 1, group_votes = 1;
    bool normalize = true;  // the chosen weights add up to 1, before `factor`
    float factor = 1;
};

// `bias`, which may be null, steers the choice and leaves the weights alone. Ties go to the lower id.
void route(Context& context, const RouteRule& rule, const float* bias, Rows<const float> logits, Rows<int32_t> ids,
           Rows<float> weights);

// Like `route`, but each token's experts are its row of `table`.
void route_by_token(Context& context, const RouteRule& rule, Rows<const int32_t> table, const int32_t* tokens,
                    Rows<const float> logits, Rows<int32_t> ids, Rows<float> weights);

}  // namespace hm
