#include "store/policy.h"

#include <cmath>

#include "ops/context.h"

namespace hm {
namespace {

// In tokens. On Granite's routing, half-lives from 32 to 64 do best, and a second, longer one adds nothing.
constexpr double kHalfLife = 48;
// However long a prompt is, it counts as so many tokens. It then shifts the scores, and does not erase them.
constexpr int kMostTokensOfAStep = 64;
constexpr double kLargestUnit = 1e100;

}  // namespace

void Ranking::begin_step(int tokens) {
    require(tokens > 0, "a step has at least one token");
    const std::lock_guard lock(mutex_);
    if (one_ > kLargestUnit) {
        for (double& score : scores_) score /= one_;
        one_ = 1;
    }
    const double kept = std::exp2(-std::min(tokens, kMostTokensOfAStep) / kHalfLife);
    one_ /= kept;
    of_token_ = one_ * (1 - kept) / tokens;
    is_long_step_ = tokens >= kMostTokensOfAStep;
    counted_keys_ = 0;
}

void Ranking::add(int first_key, const std::vector<int>& counts) {
    require(first_key >= 0 && first_key + counts.size() <= scores_.size(), "the experts lie outside the ranking");
    const std::lock_guard lock(mutex_);
    for (size_t at = 0; at < counts.size(); ++at) scores_[first_key + at] += counts[at] * of_token_;
    counted_keys_ = first_key + counts.size();
}

std::vector<double> Ranking::scores() const {
    const std::lock_guard lock(mutex_);
    std::vector<double> shares = scores_;
    for (double& share : shares) share /= one_;
    return shares;
}

void Ranking::set_scores(const std::vector<double>& scores) {
    require(scores.size() == scores_.size(), "there must be a score for each expert");
    const std::lock_guard lock(mutex_);
    scores_ = scores;
    one_ = 1;
    of_token_ = 0;
}

Tier::Tier(std::shared_ptr<const Ranking> ranking, int slots)
    : ranking_(std::move(ranking)), slots_(slots), slot_of_(ranking_->keys(), kNone), is_held_above_(ranking_->keys()) {
    require(slots >= 0, "a tier cannot have fewer than no slots");
    holders_.assign(slots, kNone);
    for (int slot = slots; slot-- > 0;) free_slots_.push_back(slot);
}

Tier::Admission Tier::admit(int key, double lead, const IsInUse& is_in_use) {
    require(slot_of(key) == kNone, "the tier holds that expert already");
    if (!free_slots_.empty()) {
        const int slot = slot_of_[key] = free_slots_.back();
        free_slots_.pop_back();
        holders_[slot] = key;
        return {slot, kNone};
    }
    const auto worth = [&](int each) { return is_held_above_[each] ? -1 : ranking_->scores_[each]; };
    double lowest = worth(key) - lead * ranking_->one_;
    int evicted = kNone;
    const int first_spared = ranking_->is_long_step_ ? ranking_->counted_keys_ : ranking_->keys();
    for (const int holder : holders_)
        if (worth(holder) < lowest && holder < first_spared && !(is_in_use && is_in_use(holder))) {
            lowest = worth(holder);
            evicted = holder;
        }
    if (evicted == kNone) return {};
    const int slot = slot_of_[key] = std::exchange(slot_of_[evicted], kNone);
    holders_[slot] = key;
    return {slot, evicted};
}

void Tier::forget(int key) {
    require(slot_of(key) != kNone, "the tier does not hold that expert");
    holders_[slot_of_[key]] = kNone;
    free_slots_.push_back(std::exchange(slot_of_[key], kNone));
}

}  // namespace hm
