#include "store/paging.h"

namespace hm {

ExpertPool::ExpertPool(Stacks given, std::shared_ptr<const Ranking> ranking, int passing_slots)
    : stacks(std::move(given)), passing(passing_slots), tier(std::move(ranking), stacks[0]->count - passing) {
    require(passing > 0, "a pool needs a slot for experts to pass through");
    for (const auto& stack : stacks)
        require(stack->count == stacks[0]->count && stack->rows % kTileRows == 0, "the stacks do not fit together");
}

Paging::Paging(std::shared_ptr<ExpertPool> own_pool, std::shared_ptr<Disk> own_disk, ExpertSource own_source,
               int own_first_key, int experts, std::array<std::vector<float>, kStacks> scales)
    : pool(std::move(own_pool)),
      disk(std::move(own_disk)),
      source(std::move(own_source)),
      first_key(own_first_key),
      count(experts),
      scales_(std::move(scales)) {
    require(source.start || source.places.size() == size_t{1} * count * kStacks, "each expert needs its places");
    for (int stack = 0; stack < kStacks; ++stack) {
        const Matrix& matrix = *pool->stacks[stack];
        require(source.bytes[stack] == matrix.rows * matrix.format.row_bytes(matrix.cols) &&
                    scales_[stack].size() == (matrix.format.header_bytes ? size_t{1} * count * matrix.rows : 0),
                "the experts do not fit the pool");
    }
}

// Each node's threads tile its own rows of the three matrices, in one job.
void Paging::put(Context& context, const ExpertRows& rows, int expert, int slot) const {
    const Stacks& stacks = pool->stacks;
    context.pool.label("experts from the disk");
    context.pool.for_each_on_nodes(
        [&](int node) {
            int64_t tiles = 0;
            for (const auto& stack : stacks) tiles += stack->tiles_on(node).size();
            return tiles;
        },
        [&](int node, int64_t task) {
            int stack = 0;
            while (task >= stacks[stack]->tiles_on(node).size()) task -= stacks[stack++]->tiles_on(node).size();
            const Matrix& matrix = *stacks[stack];
            const int number = matrix.tiles_on(node).begin + task;
            const size_t first_row = size_t{1} * number * kTileRows;
            uint8_t* tile = matrix.tile(node, slot, number);
            put_rows(matrix.format, rows[stack] + first_row * matrix.format.row_bytes(matrix.cols), matrix.cols, tile);
            if (scales_[stack].empty()) return;
            auto& header = *reinterpret_cast<TileHeader*>(tile) = {};
            std::copy_n(&scales_[stack][size_t{1} * expert * matrix.rows + first_row], kTileRows, header.scale);
        });
}

int Paging::land(Context& context, ExpertReads& reads, int expert, const std::vector<int>& counts, int passing) const {
    // A virtual machine's disk is served by the same cores, and spinning would halve its rate.
    if (!reads.has_landed()) context.pool.rest();
    const ExpertRows rows = reads.wait();  // it throws before any slot has changed
    const auto is_in_use = [&](int key) {
        const size_t other = key - first_key;
        return other < counts.size() && counts[other] > 0;
    };
    int slot = pool->tier.admit(first_key + expert, 0, is_in_use).slot;
    if (slot == kAbsent) slot = pool->tier.slots() + passing;
    put(context, rows, expert, slot);
    reads.pop();
    return slot;
}

std::vector<int> Paging::fetch(Context& context, const std::vector<int>& experts) const {
    require(experts.size() <= static_cast<size_t>(pool->passing), "more experts than can pass at once");
    if (!disk->fault.empty()) return {};
    std::vector<int> counts(count), slots;
    for (const int expert : experts) {
        require(counts.at(expert)++ == 0, "an expert is named twice");
        slots.push_back(slot_of(expert));
    }
    disk->wanted += experts.size();
    try {
        for (size_t at = 0; at < experts.size(); ++at)
            if (slots[at] == kAbsent) {
                disk->reads.add(source, experts[at]);
                ++disk->missed;
            }
        for (size_t at = 0; at < experts.size(); ++at)
            if (slots[at] == kAbsent) slots[at] = land(context, disk->reads, experts[at], counts, at);
    } catch (const ReadError& error) {
        disk->reads.clear();
        disk->fault = error.what();
        return {};
    }
    return slots;
}

bool Filler::advance(Context& context) {
    if (!reads_.is_empty()) reads_.wait();
    const Pool::Lease lease(context.pool);
    // A step may have read an expert meanwhile, or have taken the last slot.
    const auto is_wanted = [](const Entry& entry) {
        return entry.first->slot_of(entry.second) == Paging::kAbsent && entry.first->has_free_slot();
    };
    const auto begin_more = [&] {
        for (; next_ < entries_.size() && reads_.has_free_buffer(); ++next_)
            if (const Entry& entry = entries_[next_]; is_wanted(entry)) {
                reads_.add(entry.first->source, entry.second);
                begun_.push_back(&entry);
            }
    };
    for (size_t left = begun_.size(); left > 0 && reads_.has_landed(); --left) {
        const Entry& entry = *begun_.front();
        if (is_wanted(entry))
            entry.first->land(context, reads_, entry.second, {}, 0);
        else
            reads_.pop();
        begun_.pop_front();
        begin_more();
    }
    begin_more();
    return !begun_.empty();
}

}  // namespace hm
