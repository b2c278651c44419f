#include "ops/sampling.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

namespace hm {
namespace {

// A row is cut into blocks, and a pass skips each block whose largest logit is too small to matter.
constexpr int kBlock = kPageSize;  // the size that Isa::exp_scores takes

// Every CPU that we run on has vectors of four.
using Four = float __attribute__((vector_size(16)));

Four load(const float* at) {
    Four values;
    std::memcpy(&values, at, sizeof values);
    return values;
}

// Folds values 0 to `count` into `start`: by fours in four chains, as far as they go, and then one by one.
template <class Term, class Combine>
float fold(int count, float start, const Term& term, const Combine& combine) {
    Four chains[4] = {start - Four{}, start - Four{}, start - Four{}, start - Four{}};
    int i = 0;
    for (; i + 16 <= count; i += 16)
        for (int chain = 0; chain < 4; ++chain)
            chains[chain] = combine(chains[chain], term([&](const float* x) { return load(x + i + 4 * chain); }));
    const Four four = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    float result = combine(combine(four[0], four[1]), combine(four[2], four[3]));
    for (; i < count; ++i) result = combine(result, term([&](const float* x) { return x[i]; }));
    return result;
}

bool is_finite(const float* x, int count) {
    return fold(count, 0, [&](auto at) { return at(x) * 0; }, std::plus{}) == 0;
}

float largest_of(const float* x, int count) {
    return fold(count, -INFINITY, [&](auto at) { return at(x); }, [](auto a, auto b) { return a > b ? a : b; });
}

float sum_from(float floor, const float* logits, const float* weights, int count) {
    const auto kept = [&](auto at) {
        const auto weight = at(weights);
        return at(logits) >= floor ? weight : decltype(weight){};
    };
    return fold(count, 0, kept, std::plus{});
}

class Row {
public:
    Row(const float* logits, int size) : logits_(logits), size_(size), blocks_(ceil_div(size, kBlock)) {
        for (int block = 0; block < blocks_; ++block) maxima_.push_back(largest_of(start_of(block), size_of(block)));
        max = largest_of(maxima_.data(), blocks_);
    }

    int likeliest() const {
        const int block = std::find(maxima_.begin(), maxima_.end(), max) - maxima_.begin();
        return std::find(start_of(block), logits_ + size_, max) - logits_;
    }

    // The `count` likeliest tokens, in no order but with the least likely of them last.
    std::vector<int> top(int count) const {
        float floor = -INFINITY;
        if (count <= blocks_) {  // so many blocks each have a logit that reaches this floor
            std::vector<float> maxima = maxima_;
            std::nth_element(maxima.begin(), maxima.begin() + count - 1, maxima.end(), std::greater{});
            floor = maxima[count - 1];
        }
        std::vector<int> tokens;
        for (int block = 0; block < blocks_; ++block)
            for (int token = block * kBlock; maxima_[block] >= floor && token < end_of(block); ++token)
                if (logits_[token] >= floor) tokens.push_back(token);
        const auto is_likelier = [&](int a, int b) { return this->is_likelier(a, b); };
        std::nth_element(tokens.begin(), tokens.begin() + count - 1, tokens.end(), is_likelier);
        tokens.resize(count);
        return tokens;
    }

    bool is_likelier(int a, int b) const { return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b); }

    // Gives each token from `floor` up the weight exp((logit - max) / temperature).
    void weigh(const Isa& isa, float temperature, float floor) {
        thread_local Scratch scratch;
        weights_ = scratch.get<float>(blocks_ * kBlock);
        factors_.assign(blocks_, 0);
        for (int block = 0; block < blocks_; ++block) {
            if (maxima_[block] < floor) continue;
            float* weights = weights_ + block * kBlock;
            std::transform(start_of(block), logits_ + end_of(block), weights,
                           [most = max](float x) { return x - most; });
            factors_[block] = std::exp(isa.exp_scores(weights, size_of(block), 1 / temperature).max);
        }
    }

    // Keeps the tokens from `floor` up for `pick`, and returns their weight.
    double keep_from(float floor) {
        floor_ = floor;
        sums_.assign(blocks_, 0);
        for (int block = 0; block < blocks_; ++block)
            if (maxima_[block] >= floor && factors_[block] > 0)
                sums_[block] =
                    factors_[block] * sum_from(floor, start_of(block), weights_ + block * kBlock, size_of(block));
        return std::accumulate(sums_.begin(), sums_.end(), 0.);
    }

    // The kept token at which their running weight passes `weight`; or after any rounding, the last.
    int pick(double weight) const {
        int block = 0, token = 0;
        double within = 0;
        for (int each = 0; each < blocks_ && weight >= 0; weight -= sums_[each++])
            if (sums_[each] > 0) {
                block = each;
                within = weight / factors_[each];
            }
        for (int each = block * kBlock; each < end_of(block) && within >= 0; ++each)
            if (logits_[each] >= floor_) {
                token = each;
                within -= weights_[each];
            }
        return token;
    }

    float max;

private:
    const float* start_of(int block) const { return logits_ + block * kBlock; }
    int end_of(int block) const { return std::min(size_, (block + 1) * kBlock); }
    int size_of(int block) const { return end_of(block) - block * kBlock; }

    const float* const logits_;
    const int size_, blocks_;
    std::vector<float> maxima_;
    // A token's weight is its own entry times its block's factor.
    float* weights_ = nullptr;
    std::vector<double> factors_, sums_;
    float floor_ = 0;
};

void apply_mask(const Allowed& allowed, float* logits, int size) {
    using Bits = int32_t __attribute__((vector_size(16)));
    const int covered = std::min<size_t>(size, 8 * allowed.mask_bytes);
    int token = 0;
    for (; token + 4 <= covered; token += 4) {
        const Bits bits = (Bits{} + (allowed.mask[token / 8] >> token % 8)) & Bits{1, 2, 4, 8};
        const Four kept = bits != 0 ? load(logits + token) : -INFINITY - Four{};
        std::memcpy(logits + token, &kept, sizeof kept);
    }
    for (; token < size; ++token)
        if (token >= covered || !(allowed.mask[token / 8] >> token % 8 & 1)) logits[token] = -INFINITY;
}

}  // namespace

Sampler::Sampler(const SamplingRule& rule, uint64_t seed, const std::vector<int>& prompt,
                 std::vector<std::pair<int, float>> biases)
    : rule_(rule),
      penalizes_(rule.repetition_penalty != 1 || rule.presence_penalty != 0 || rule.frequency_penalty != 0),
      biases_(std::move(biases)),
      random_(seed) {
    for (int token : prompt) seen(token);
}

Sampler::Seen& Sampler::seen(int token) {
    const auto [place, is_new] = places_.try_emplace(token, seen_.size());
    if (is_new) seen_.push_back({token, 0});
    return seen_[place->second];
}

int Sampler::sample(const Isa& isa, const float* logits, int size, const Allowed& allowed) {
    if (!is_finite(logits, size)) return kNotFinite;
    const int token = draw(isa, adjusted(logits, size, allowed), size);
    if (token >= 0 && penalizes_) ++seen(token).count;
    return token;
}

const float* Sampler::adjusted(const float* given, int size, const Allowed& allowed) const {
    if (seen_.empty() && biases_.empty() && !allowed.mask && allowed.banned.empty()) return given;
    thread_local Scratch scratch;
    float* logits = scratch.get<float>(size);
    std::copy_n(given, size, logits);
    const auto of = [&](int token) -> float& {
        require(0 <= token && token < size, "a token is out of range");
        return logits[token];
    };
    for (const auto& [token, count] : seen_) {
        float logit = of(token);
        logit = logit > 0 ? logit / rule_.repetition_penalty : logit * rule_.repetition_penalty;
        if (count) logit -= rule_.presence_penalty + rule_.frequency_penalty * count;
        of(token) = std::clamp(logit, -1e30f, 1e30f);  // an extreme penalty could overflow
    }
    for (const auto& [token, bias] : biases_) of(token) += bias;
    if (allowed.mask) apply_mask(allowed, logits, size);
    for (int token : allowed.banned) of(token) = -INFINITY;
    return logits;
}

// top_p is applied by rejection, which needs no sorting. A token is in the nucleus if those likelier than it weigh less
// than top_p. If the one drawn is not, neither is any less likely one, so the next draw is among the likelier alone.
int Sampler::draw(const Isa& isa, const float* logits, int size) {
    Row row(logits, size);
    if (row.max == -INFINITY) return kNoneAllowed;
    if (std::isnan(row.max)) return kNotFinite;
    if (rule_.temperature == 0) return row.likeliest();
    float floor = -FLT_MAX;
    if (0 < rule_.top_k && rule_.top_k < size) floor = std::max(floor, logits[row.top(rule_.top_k).back()]);
    row.weigh(isa, rule_.temperature, floor);
    double kept = row.keep_from(floor);
    const double nucleus = rule_.top_p * kept;
    if (rule_.min_p > 0) kept = row.keep_from(std::max(floor, row.max + rule_.temperature * std::log(rule_.min_p)));
    while (kept > 0) {  // the likeliest token weighs 1, unless a setting is NaN
        const int token = row.pick(kept * (random_() >> 11) * 0x1p-53);
        if (rule_.top_p >= 1 || logits[token] == row.max) return token;
        kept = row.keep_from(std::nextafter(logits[token], INFINITY));
        if (kept < nucleus) return token;
    }
    return kNotFinite;
}

Logprobs logprobs_of(const Isa& isa, const float* logits, int size, int token, int alternatives) {
    require(0 <= token && token < size, "a token is out of range");
    Row row(logits, size);
    row.weigh(isa, 1, -FLT_MAX);
    const float log_total = std::log(row.keep_from(-FLT_MAX));
    const auto logprob = [&](int each) { return logits[each] - row.max - log_total; };
    const int likelier = std::count_if(logits, logits + size, [own = logits[token]](float x) { return x > own; });
    Logprobs result{logprob(token), likelier + 1, {}};
    if (alternatives <= 0) return result;
    std::vector<int> top = row.top(std::min(alternatives, size));
    std::sort(top.begin(), top.end(), [&](int a, int b) { return row.is_likelier(a, b); });
    for (int each : top) result.top.emplace_back(each, logprob(each));
    return result;
}

}  // namespace hm
