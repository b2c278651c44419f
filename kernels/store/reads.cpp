// Direct reads go through Linux's own queue (io_submit), so they need no threads that would have to win a core from the
// pinned workers. The system calls are made here, so that building needs no libaio.
#include "store/reads.h"

#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "ops/context.h"
#include "runtime/stopwatch.h"

namespace hm {
namespace {

constexpr int64_t kBlock = 4096;
constexpr int kEventsAtOnce = 32;

const ExpertSource::Place& place_of(const ExpertSource& source, int expert, int stack) {
    return source.places.at(size_t{1} * expert * kStacks + stack);
}

std::string failure(const ExpertFile& file, int code) { return file.path + " cannot be read: " + std::strerror(code); }

// A write changes the time before it changes the bytes, so a file whose time is the same after a read was read whole.
std::string complaint_about(ExpertFile& file) {
    struct stat status;
    if (fstat(file.descriptor, &status)) return failure(file, errno);
    const int64_t modified_ns = status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
    if (status.st_size == file.size && modified_ns == file.modified_ns) return {};
    const std::string complaint = file.confirm();
    if (complaint.empty()) {
        file.size = status.st_size;
        file.modified_ns = modified_ns;
    }
    return complaint;
}

}  // namespace

bool ExpertReads::are_possible() {
    static const bool is_allowed = [] {
        aio_context_t queue = 0;
        return syscall(SYS_io_setup, 1, &queue) == 0;  // closing it again would take tens of milliseconds
    }();
    return is_allowed;
}

size_t ExpertReads::buffer_bytes(size_t expert_bytes) { return round_up(expert_bytes, kBlock) + 2 * kStacks * kBlock; }

ExpertReads::ExpertReads(size_t expert_bytes, int buffers)
    : buffer_bytes_(buffer_bytes(expert_bytes)), memory_(map_huge_pages(buffer_bytes_ * buffers)), buffers_(buffers) {
    require(buffers > 0, "reading needs a buffer");
    for (int number = buffers; number-- > 0;) free_buffers_.push_back(memory_.get() + number * buffer_bytes_);
}

ExpertReads::~ExpertReads() {
    clear();
    if (queue_) syscall(SYS_io_destroy, queue_);
}

void ExpertReads::add(const ExpertSource& source, int expert) {
    require(buffer_bytes(source.bytes[0] + source.bytes[1] + source.bytes[2]) <= buffer_bytes_,
            "the expert is larger than the buffers");
    Read& read = waiting_.emplace_back();
    read.source = &source;
    read.expert = expert;
    begin_waiting();
}

void ExpertReads::begin_waiting() {
    while (!waiting_.empty() && has_free_buffer()) {
        Read& read = begun_.emplace_back(std::move(waiting_.front()));
        waiting_.pop_front();
        read.buffer = free_buffers_.back();  // the one that was used last may still be in a cache
        free_buffers_.pop_back();
        for (const size_t size : read.source->bytes) bytes += size;
        if (read.source->start) {
            uint8_t* at = read.buffer;
            for (int stack = 0; stack < kStacks; at += read.source->bytes[stack++]) read.rows[stack] = at;
            read.wait = read.source->start(read.expert, read.rows);
        } else {
            begin_direct(read);
        }
    }
}

void ExpertReads::begin_direct(Read& read) {
    if (!queue_ && syscall(SYS_io_setup, kStacks * buffers_, &queue_)) {
        read.complaint = std::string("reads cannot be queued (see fs.aio-max-nr): ") + std::strerror(errno);
        return;
    }
    iocb requests[kStacks] = {};
    iocb* pointers[kStacks];
    uint8_t* at = read.buffer;
    for (int stack = 0; stack < kStacks; ++stack) {
        const auto& [file, offset] = place_of(*read.source, read.expert, stack);
        iocb& request = *(pointers[stack] = &requests[stack]);
        request.aio_data = reinterpret_cast<uintptr_t>(&read) + stack;  // a Read's address is a multiple of 8
        request.aio_lio_opcode = IOCB_CMD_PREAD;
        request.aio_fildes = file->descriptor;
        request.aio_buf = reinterpret_cast<uintptr_t>(at);
        request.aio_offset = offset - offset % kBlock;
        request.aio_nbytes = round_up(offset % kBlock + read.source->bytes[stack], kBlock);
        read.rows[stack] = at + offset % kBlock;
        at += request.aio_nbytes;
    }
    while (read.under_way < kStacks && read.complaint.empty()) {
        const long taken = syscall(SYS_io_submit, queue_, kStacks - read.under_way, pointers + read.under_way);
        if (taken > 0)
            read.under_way += taken;
        else if (errno != EINTR)
            read.complaint = failure(*place_of(*read.source, read.expert, read.under_way).file, errno);
    }
}

// Notes the direct reads that have ended.
void ExpertReads::collect(bool may_block) {
    io_event events[kEventsAtOnce];
    timespec no_time{};
    const long count =
        syscall(SYS_io_getevents, queue_, long{may_block}, kEventsAtOnce, events, may_block ? nullptr : &no_time);
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot wait for reads");
    for (long at = 0; at < count; ++at) {
        const int stack = events[at].data % 8;
        Read& read = *reinterpret_cast<Read*>(events[at].data - stack);
        const auto& [file, offset] = place_of(*read.source, read.expert, stack);
        --read.under_way;
        if (events[at].res < 0)
            read.complaint = failure(*file, -events[at].res);
        else if (static_cast<size_t>(events[at].res) < offset % kBlock + read.source->bytes[stack])
            read.complaint = file->path + " is shorter than when the model was opened";
    }
}

bool ExpertReads::has_landed() {
    const Read& read = begun_.front();
    if (read.under_way) collect(false);
    return !read.under_way && !read.wait;
}

void ExpertReads::settle(Read& read) {
    if (read.wait) read.complaint = std::exchange(read.wait, nullptr)();
    while (read.under_way) collect(true);
}

ExpertRows ExpertReads::wait() {
    Read& read = begun_.front();
    const Stopwatch clock;
    settle(read);
    waiting_seconds += clock.seconds();
    for (int stack = 0; stack < kStacks && read.complaint.empty() && !read.source->start; ++stack)
        read.complaint = complaint_about(*place_of(*read.source, read.expert, stack).file);
    if (!read.complaint.empty()) throw ReadError(read.complaint);
    return read.rows;
}

void ExpertReads::pop() {
    settle(begun_.front());
    free_buffers_.push_back(begun_.front().buffer);
    begun_.pop_front();
    begin_waiting();
}

void ExpertReads::clear() {
    waiting_.clear();
    while (!is_empty()) pop();
}

}  // namespace hm
