// From a row of logits to a token, or to log-probabilities. Each takes a few passes over the row, and sorts nothing.
#pragma once

#include <random>
#include <unordered_map>

#include "ops/context.h"

namespace hm {

struct SamplingRule {
    float temperature;  // 0 takes the likeliest token
    int top_k;          // 0 is no limit
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
};

// The tokens that may come next.
struct Allowed {
    const uint8_t* mask;  // a bit for each, lowest first, and any beyond its end are not; null allows all
    size_t mask_bytes;
    std::vector<int> banned;
};

// One for each request, with a generator of its own, so that a seed gives the same text in any batch.
class Sampler {
public:
    static constexpr int kNotFinite = -1, kNoneAllowed = -2;

    // `prompt` has the distinct tokens of the prompt, for the repetition penalty.
    Sampler(const SamplingRule& rule, uint64_t seed, const std::vector<int>& prompt,
            std::vector<std::pair<int, float>> biases);

    // Applies, in this order: penalties, biases, what is allowed, temperature, top_k, top_p and min_p.
    // Returns a token, or one of the two faults above.
    int sample(const Isa& isa, const float* logits, int size, const Allowed& allowed);

private:
    struct Seen {
        int token, count;  // in the reply
    };

    const float* adjusted(const float* logits, int size, const Allowed& allowed) const;
    int draw(const Isa& isa, const float* logits, int size);
    Seen& seen(int token);

    const SamplingRule rule_;
    const bool penalizes_;
    const std::vector<std::pair<int, float>> biases_;
    std::mt19937_64 random_;
    std::vector<Seen> seen_;
    std::unordered_map<int, size_t> places_;  // in `seen_`, by token
};

struct Logprobs {
    float chosen;
    int rank;                                // of the chosen token, from 1
    std::vector<std::pair<int, float>> top;  // likeliest first
};

// The logits must be finite.
Logprobs logprobs_of(const Isa& isa, const float* logits, int size, int token, int alternatives);

}  // namespace hm
