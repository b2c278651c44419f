// Reading experts from a model's own files, many at once, while the caller computes.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace hm {

constexpr int kStacks = 3;  // gate, up and down
using ExpertRows = std::array<uint8_t*, kStacks>;

// The disk has failed, or a file has changed.
struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A file that is open for direct reads, which pass by the page cache and so take no memory from the experts.
struct ExpertFile {
    std::string path;
    int descriptor;
    // Called when the file's size or time is not as last seen. Returns a complaint, unless its bytes are as they were.
    std::function<std::string()> confirm;
    std::atomic<int64_t> size = -1, modified_ns = -1;  // steps and the filler both read the file
};

// Where one layer's experts come from, as rows of standard blocks.
struct ExpertSource {
    struct Place {
        std::shared_ptr<ExpertFile> file;
        int64_t offset;
    };
    using Wait = std::function<std::string()>;  // it returns a complaint, or nothing

    std::array<size_t, kStacks> bytes;  // of one expert
    std::vector<Place> places;          // [experts, kStacks]
    // For rows that cannot be read directly, and so have no places. It starts to fill the buffers on other threads.
    std::function<Wait(int expert, const ExpertRows& rows)> start;
};

// A queue of experts. The first few are being read, each into a buffer of its own. One thread uses it at a time.
class ExpertReads {
public:
    // Whether this kernel lets us queue reads.
    static bool are_possible();
    // What a buffer must have for an expert of so many bytes, since a direct read starts and ends at a disk's block.
    static size_t buffer_bytes(size_t expert_bytes);

    ExpertReads(size_t expert_bytes, int buffers);
    ExpertReads(const ExpertReads&) = delete;
    ~ExpertReads();

    bool is_empty() const { return begun_.empty(); }
    bool has_free_buffer() const { return !free_buffers_.empty(); }
    void add(const ExpertSource& source, int expert);

    // These are about the first expert in the queue.
    bool has_landed();
    // Waits for its rows. They are valid until `pop`. Throws if they cannot be trusted.
    ExpertRows wait();
    void pop();

    // Forgets all of them, once nothing is writing to the buffers.
    void clear();

    // Since the start.
    int64_t bytes = 0;
    double waiting_seconds = 0;

private:
    struct Read {
        const ExpertSource* source;
        int expert;
        uint8_t* buffer = nullptr;
        ExpertRows rows{};
        int under_way = 0;  // of its direct reads
        std::string complaint;
        ExpertSource::Wait wait;
    };

    void begin_waiting();
    void begin_direct(Read& read);
    void collect(bool may_block);
    void settle(Read& read);

    const size_t buffer_bytes_;
    const std::shared_ptr<uint8_t> memory_;
    std::vector<uint8_t*> free_buffers_;
    std::deque<Read> begun_, waiting_;
    unsigned long queue_ = 0;  // the kernel's, which is made at the first direct read
    const int buffers_;
};

}  // namespace hm
