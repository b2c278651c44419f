// The host's side of the hand-off. A card's stream submits a job and later waits for it; in between, a thread of ours
// replays a CPU graph over pinned buffers. No Python runs in any of it.
//
// The stream either calls `submit` and `wait`, as plain C callbacks, or writes one flag and waits for another. Flags
// spare the driver's round trips, which take tens of microseconds each.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "ops/graph.h"

namespace hm {

class Handoff {
public:
    // In pinned memory. The stream sets the first to 1, and we set the second.
    struct Flags {
        std::atomic<uint32_t> is_submitted, is_done;
    };

    struct Job {
        Handoff* handoff;
        Graph* graph;
        Flags* flags = nullptr;
    };

    // A callback has no way to fail, so the caller must read this after each step, before it trusts any result.
    struct Status {
        std::string error;  // the first; after it no job runs and no wait blocks
        int64_t collected;  // jobs that were finished when a wait returned
        double working_seconds, waiting_seconds;
    };

    Handoff(const Pool& pool, double timeout_seconds);
    ~Handoff();

    static void submit(void* job) noexcept;
    static void wait(void* handoff) noexcept;  // for every job submitted so far

    // Clears the jobs' flags, and runs each in turn once the stream has submitted it. Call it before the stream can
    // reach them. After an error every job counts as done, so the card never hangs.
    void watch(const std::vector<const Job*>& jobs);

    Status status() const;

private:
    // Shared with the thread, which outlives us if it is stuck.
    struct State {
        std::mutex mutex;
        std::condition_variable changed;
        std::deque<Job> queue;                           // a job stays first while it runs
        std::atomic<int64_t> submitted{0}, finished{0};  // written under the mutex, but spun on without it
        std::atomic<bool> stopping = false;
        std::condition_variable stopped;
        std::optional<std::chrono::steady_clock::time_point> flagged_job_began;
        Status status{};
    };

    static void serve(State& state);
    static void fail(State& state, const std::string& error);
    void guard();

    const std::chrono::duration<double> timeout_;
    const std::shared_ptr<State> state_ = std::make_shared<State>();
    std::thread thread_;
    std::thread guard_;  // with flags, no callback is there to notice that a job is stuck
};

}  // namespace hm
