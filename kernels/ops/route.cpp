#include "ops/route.h"

#include "ops/scalars.h"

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

void score(Scoring scoring, const float* logits, int count, float* out) {
    if (scoring == Scoring::softmax) return softmax(logits, count, out);
    for (int i = 0; i < count; ++i)
        out[i] = scoring == Scoring::sigmoid ? sigmoid(logits[i]) : std::sqrt(softplus(logits[i]));
}

void weigh(const RouteRule& rule, const float* scores, const int32_t* ids, int k, float* weights) {
    float sum = 1e-20f;
    for (int j = 0; j < k; ++j) sum += scores[ids[j]];
    for (int j = 0; j < k; ++j) weights[j] = scores[ids[j]] / (rule.normalize ? sum : 1) * rule.factor;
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
        score(rule.scoring, logits[t], experts, scores);
        for (int i = 0; i < experts; ++i) choice_scores[i] = bias ? scores[i] + bias[i] : scores[i];
        if (rule.kept_groups < rule.groups) hide_losing_groups(rule, size, choice_scores);
        top_k(choice_scores, experts, k, ids[t]);
        weigh(rule, scores, ids[t], k, weights[t]);
    });
}

void route_by_token(Context& context, const RouteRule& rule, Rows<const int32_t> table, const int32_t* tokens,
                    Rows<const float> logits, Rows<int32_t> ids, Rows<float> weights) {
    const int k = table.cols, experts = logits.cols;
    require(experts <= kMaxExperts && ids.has_shape(logits.rows, k) && weights.has_shape(logits.rows, k),
            "the operands' shapes do not fit together");
    for_each_row(context, logits.rows, 16 * experts, [&](int64_t t) {
        require(0 <= tokens[t] && tokens[t] < table.rows, "a token is out of range");
        std::copy_n(table[tokens[t]], k, ids[t]);
        for (int j = 0; j < k; ++j) require(0 <= ids[t][j] && ids[t][j] < experts, "an expert is out of range");
        float scores[kMaxExperts];
        score(rule.scoring, logits[t], experts, scores);
        weigh(rule, scores, ids[t], k, weights[t]);
    });
}

}  // namespace hm
