// The host's side of the hand-off. An accelerator's stream calls `submit` and later `wait`, as plain C callbacks; in
// between, a thread of ours replays a CPU graph over pinned buffers. No Python runs in any of it.
#pragma once

#include <deque>
#include <string>

#include "ops/graph.h"

namespace hm {

class Handoff {
public:
    struct Job {
        Handoff* handoff;
        Graph* graph;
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

    Status status() const;

private:
    // Shared with the thread, which outlives us if it is stuck.
    struct State {
        std::mutex mutex;
        std::condition_variable changed;
        std::deque<Graph*> queue;
        std::atomic<int64_t> submitted{0}, finished{0};  // written under the mutex, but spun on without it
        bool stopping = false;
        Status status{};
    };

    static void serve(State& state);

    const std::chrono::duration<double> timeout_;
    const std::shared_ptr<State> state_ = std::make_shared<State>();
    std::thread thread_;
};

}  // namespace hm
