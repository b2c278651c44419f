#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace hm {

constexpr size_t kHugePage = 2 << 20, kArenaStep = 256 << 20, kCacheLine = 64;

std::shared_ptr<uint8_t> map_huge_pages(size_t bytes) {
    const size_t size = bytes + kHugePage;
    void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    auto* start = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<intptr_t>(base), kHugePage));
    madvise(start, bytes, MADV_HUGEPAGE);  // advice only: the start-up report says when the system has them off
    return {start, [base, size](uint8_t*) { munmap(base, size); }};
}

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
    bytes = round_up(bytes, kCacheLine);
    if (used_ + bytes > size_) {
        const size_t size = std::max(bytes, kArenaStep);
        mapping_ = map_huge_pages(size);
        size_ = size;
        used_ = 0;
    }
    used_ += bytes;
    return {mapping_, mapping_.get() + used_ - bytes};
}

}  // namespace hm
