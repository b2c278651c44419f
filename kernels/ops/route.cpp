#include "ops/route.h"

#include <cmath>

namespace hm {
namespace {

constexpr int kMaxExperts = 4096;

// The indices of the `count` largest values, largest first. They are distinct and in range even among NaNs.
void top_k(const float* values, int size, int count, int32_t* indices) {
    for (int i = 0; i < size; ++i) {
        int at = std::min(i, count);
        for (; at > 0 && values[i] > values[indices[at - 1]]; --at)
            if (at < count) indices[at] = indices[at - 1];
        if (at < count) indices[at] = i;
    }
}

void softmax(const float* logits, int count, float* out) {
    const float largest = *std::max_element(logits, logits + count);
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += out[i] = std::exp(logits[i] - largest);
    for (int i = 0; i < count; ++i) out[i] /= sum;
}

void hide_losing_groups(const RouteRule& rule, int size, float* choice_scores) {
    float votes[kMaxExperts] = {};
    int32_t indices[kMaxExperts];
    for (int group = 0; group < rule.groups; ++group) {
        top_k(choice_scores + group * size, size, rule.group_votes, indices);
        for (int i = 0; i < rule.group_votes; ++i) votes[group] += choice_scores[group * size + indices[i]];
    }
    top_k(votes, rule.groups, rule.groups, indices);
    for (int rank = rule.kept_groups; rank < rule.groups; ++rank)
        std::fill_n(choice_scores + indices[rank] * size, size, -INFINITY);
}

}  // namespace

void route(Context& context, const RouteRule& rule, const float* bias, Rows<const float> logits, Rows<int32_t> ids,
           Rows<float> weights) {
    const int k = ids.cols, experts = logits.cols, size = experts / std::max(rule.groups, 1);
    require(ids.rows == logits.rows && weights.has_shape(ids.rows, k), "the operands' shapes do not fit together");
    require(experts <= kMaxExperts && size * rule.groups == experts && rule.kept_groups <= rule.groups &&
                rule.group_votes <= size && 0 < k && k <= rule.kept_groups * size,
            "the routing rule does not fit the experts");
    for_each_row(context, logits.rows, 16 * experts, [&](int64_t t) {
        float scores[kMaxExperts], choice_scores[kMaxExperts];
        if (rule.sigmoid)
            std::transform(logits[t], logits[t + 1], scores, [](float x) { return 1 / (1 + std::exp(-x)); });
        else
            softmax(logits[t], experts, scores);
        for (int i = 0; i < experts; ++i) choice_scores[i] = bias ? scores[i] + bias[i] : scores[i];
        if (rule.kept_groups < rule.groups) hide_losing_groups(rule, size, choice_scores);
        top_k(choice_scores, experts, k, ids[t]);
        float sum = 1e-20f;
        for (int j = 0; j < k; ++j) sum += scores[ids[t][j]];
        for (int j = 0; j < k; ++j) weights[t][j] = scores[ids[t][j]] / (rule.normalize ? sum : 1) * rule.factor;
    });
}

}  // namespace hm
