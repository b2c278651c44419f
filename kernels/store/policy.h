// Which experts a cache should hold. One policy serves the host's memory and the card's. It knows experts only as
// numbers, so it can be replayed on a trace of a model's routing.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace hm {

// Each expert's score: the share of recent tokens that chose it. A key numbers the experts of all layers in a row.
class Ranking {
public:
    explicit Ranking(int keys) : scores_(keys) {}

    int keys() const { return static_cast<int>(scores_.size()); }

    // Ages all scores by a step of so many tokens, whose choices `add` then counts.
    void begin_step(int tokens);
    // `counts[i]` of the step's tokens chose the expert `first_key + i`.
    void add(int first_key, const std::vector<int>& counts);
    double score(int key) const { return scores_[key] / one_; }

    // Any thread may call these two.
    std::vector<double> scores() const;
    void set_scores(const std::vector<double>& scores);

private:
    friend class Tier;

    // Ageing makes the unit grow, so that it need not touch the scores.
    std::vector<double> scores_;
    double one_ = 1;
    double of_token_ = 0;  // what one token's choice adds in this step
    bool is_long_step_ = false;
    int counted_keys_ = 0;  // the step has passed the layers of these
    mutable std::mutex mutex_;
};

// Slots that any of some experts may take.
class Tier {
public:
    static constexpr int kNone = -1;
    struct Admission {
        int slot = kNone, evicted = kNone;
    };
    using IsInUse = std::function<bool(int key)>;

    Tier(std::shared_ptr<const Ranking> ranking, int slots);

    int slots() const { return slots_; }
    int held() const { return slots_ - static_cast<int>(free_slots_.size()); }
    int slot_of(int key) const { return slot_of_.at(key); }
    const std::vector<int>& holders() const { return holders_; }

    // Gives an absent expert a free slot, or else the slot of the lowest score, if its own is higher by more than
    // `lead`. A long step evicts nothing from the layers that it has yet to reach: it would have to bring them back.
    Admission admit(int key, double lead = 0, const IsInUse& is_in_use = {});
    // Takes back the admission of an expert that could not be brought. Its slot is free again.
    void forget(int key);
    // An expert that a faster tier holds too is the first to be evicted.
    void set_held_above(int key, bool is_held) { is_held_above_.at(key) = is_held; }

private:
    const std::shared_ptr<const Ranking> ranking_;
    const int slots_;
    std::vector<int> holders_;  // by slot
    std::vector<int> free_slots_;
    std::vector<int> slot_of_;  // by key
    std::vector<char> is_held_above_;
};

}  // namespace hm
