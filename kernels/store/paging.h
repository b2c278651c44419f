// Experts that are not all in memory: the slots that layers share, and filling them from the disk.
#pragma once

#include "ops/matrix.h"
#include "store/policy.h"
#include "store/reads.h"

namespace hm {

using Stacks = std::array<std::shared_ptr<Matrix>, kStacks>;

// The reads that steps wait for, of all layers.
struct Disk {
    Disk(size_t expert_bytes, int buffers) : reads(expert_bytes, buffers) {}

    ExpertReads reads;
    // Why a read has failed. Until it is taken, the experts' sums are NaN, which fails the step's requests on any rank.
    std::string fault;
    int64_t wanted = 0, missed = 0;  // experts, each counted once in a step
};

// Slots in host memory for the experts of all layers of one shape and type.
struct ExpertPool {
    // The last `passing` matrices of each stack are for experts that a step needs and that the policy does not keep.
    ExpertPool(Stacks stacks, std::shared_ptr<const Ranking> ranking, int passing);

    const Stacks stacks;
    const int passing;
    Tier tier;
};

// One layer's way into a pool. Use it under the pool's lease, which is also the lock of all slots.
class Paging {
public:
    static constexpr int kAbsent = Tier::kNone;

    // `scales` has one for each row of each expert, for the types whose tiles have a header.
    Paging(std::shared_ptr<ExpertPool> pool, std::shared_ptr<Disk> disk, ExpertSource source, int first_key, int count,
           std::array<std::vector<float>, kStacks> scales);

    int slot_of(int expert) const { return pool->tier.slot_of(first_key + expert); }
    bool has_free_slot() const { return pool->tier.held() < pool->tier.slots(); }

    // Takes the first expert in the queue of `reads`, which must be this one, and returns the slot that it now has. If
    // the policy does not keep it, that is the passing slot of the given number. No expert with a count is evicted.
    int land(Context& context, ExpertReads& reads, int expert, const std::vector<int>& counts, int passing) const;

    // Brings these experts into memory, and returns their slots. Those that only pass are there until the next use of
    // the pool. It returns nothing after a fault.
    std::vector<int> fetch(Context& context, const std::vector<int>& experts) const;

    const std::shared_ptr<ExpertPool> pool;
    const std::shared_ptr<Disk> disk;
    const ExpertSource source;
    const int first_key, count;

private:
    void put(Context& context, const ExpertRows& rows, int expert, int slot) const;

    const std::array<std::vector<float>, kStacks> scales_;
};

// Fills free slots in the background. It never evicts, and has a queue of its own, so that no step waits behind it.
class Filler {
public:
    using Entry = std::pair<std::shared_ptr<Paging>, int>;  // a layer, and one of its experts

    Filler(std::vector<Entry> entries, size_t expert_bytes, int buffers)
        : entries_(std::move(entries)), reads_(expert_bytes, buffers) {}

    // Waits for the disk without the pool's lease, and then takes the lease to tile what has landed. Returns whether
    // there is more to do.
    bool advance(Context& context);

private:
    const std::vector<Entry> entries_;
    size_t next_ = 0;
    std::deque<const Entry*> begun_;
    ExpertReads reads_;
};

}  // namespace hm
