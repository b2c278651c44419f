#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <stdexcept>

namespace hm {

constexpr size_t kSmallPage = 4 << 10, kArenaStep = 256 << 20;

// The system call itself, so that building needs no libnuma.
int bind_to_node(void* start, size_t bytes, int node) {
    constexpr int kBind = 2, kMaxNodes = 1024, kWordBits = 8 * sizeof(unsigned long);
    if (node < 0 || node >= kMaxNodes) return EINVAL;
    unsigned long mask[kMaxNodes / kWordBits] = {};
    mask[node / kWordBits] = 1ul << node % kWordBits;
    return syscall(SYS_mbind, start, bytes, kBind, mask, kMaxNodes + 1, 0) ? errno : 0;
}

int binding_error(int node) { return bind_to_node(map_huge_pages(kHugePage).get(), kHugePage, node); }

std::shared_ptr<uint8_t> map_huge_pages(size_t bytes, int node) {
    const size_t size = bytes + kHugePage;
    void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    auto* start = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<intptr_t>(base), kHugePage));
    madvise(start, bytes, MADV_HUGEPAGE);  // advice only: the start-up report says when the system has them off
    if (node >= 0) bind_to_node(start, bytes, node);  // if denied, pages go to the node whose worker first writes them
    return {start, [base, size](uint8_t*) { munmap(base, size); }};
}

void touch_piece(uint8_t* start, size_t bytes, int64_t piece) {
    for (size_t at = piece * kHugePage; at < std::min(bytes, (piece + 1) * kHugePage); at += kSmallPage) start[at] = 0;
}

std::shared_ptr<uint8_t> map_file(int file, size_t bytes, size_t page_bytes, bool writes) {
    const size_t size = bytes + page_bytes;
    void* base = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    auto* start = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<intptr_t>(base), page_bytes));
    std::shared_ptr<uint8_t> mapping(start, [base, size](uint8_t*) { munmap(base, size); });
    if (mmap(start, bytes, PROT_READ | (writes ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
        throw std::bad_alloc();
    madvise(start, bytes, MADV_HUGEPAGE);
    return mapping;
}

bool make_huge_pages(void* start, size_t bytes) {
    constexpr int kCollapse = 25;  // older headers lack it
    return madvise(start, bytes, kCollapse) == 0;
}

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
    bytes = round_up(bytes, kCacheLine);
    if (!mapping_ || used_ + bytes > size_) {
        if (is_fixed_) throw std::invalid_argument("the arena is too small");
        const size_t size = std::max(bytes, kArenaStep);
        mapping_ = map_huge_pages(size, node_);
        size_ = size;
        used_ = 0;
    }
    used_ += bytes;
    return {mapping_, mapping_.get() + used_ - bytes};
}

}  // namespace hm
