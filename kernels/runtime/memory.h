// Huge-page memory for weights, and reusable scratch space.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace hm {

constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Zeroed, untouched memory that starts on a huge page. It is bound to `node`, if there is one and the system agrees.
std::shared_ptr<uint8_t> map_huge_pages(size_t bytes, int node = -1);

// Makes one huge page's worth of zeroed memory resident, on the calling thread's node unless it is bound to another.
void touch_piece(uint8_t* start, size_t bytes, int64_t piece);

// A file in memory, mapped from the start of a huge page of `page_bytes`. The mapping keeps the file's locks.
std::shared_ptr<uint8_t> map_file(int file, size_t bytes, size_t page_bytes, bool writes);

// Collapses a mapped file's pages into huge pages, even where tmpfs would not (Linux 6.1). Returns whether it could.
bool make_huge_pages(void* start, size_t bytes);

// Returns an errno, or 0.
int bind_to_node(void* start, size_t bytes, int node);

// Why memory cannot be bound to the node, as an errno; 0 if it can. Containers often deny it.
int binding_error(int node);

// Packs allocations into shared mappings, so that small matrices get huge pages too. Each keeps its mapping alive.
class Arena {
public:
    explicit Arena(int node) : node_(node) {}
    // An arena that uses only the given memory. The same calls then give the same offsets, in any process.
    Arena(int node, std::shared_ptr<uint8_t> memory, size_t bytes)
        : node_(node), is_fixed_(true), mapping_(std::move(memory)), size_(bytes) {}

    int node() const { return node_; }
    std::shared_ptr<uint8_t> allocate(size_t bytes);

private:
    int node_;
    bool is_fixed_ = false;
    std::shared_ptr<uint8_t> mapping_;
    size_t used_ = 0, size_ = 0;
};

// A cache-line-aligned buffer that only grows. Its contents do not survive a call that makes it grow.
class Scratch {
public:
    Scratch() = default;
    explicit Scratch(int node) : node_(node) {}

    template <class T>
    T* get(size_t count) {
        if (count * sizeof(T) > size_) {
            const size_t size = 2 * count * sizeof(T);  // the spare half is never touched, so it costs nothing
            data_ = map_huge_pages(size, node_);
            size_ = size;
        }
        if (count * sizeof(T) > most_used_) most_used_ = count * sizeof(T);
        return reinterpret_cast<T*>(data_.get());
    }
    size_t most_used() const { return most_used_; }

private:
    int node_ = -1;
    std::shared_ptr<uint8_t> data_;
    size_t size_ = 0, most_used_ = 0;
};

}  // namespace hm
