// The one thread pool: pinned workers, grouped by NUMA node, that spin briefly between jobs and then sleep.
//
// Each worker is dealt a run of consecutive tasks, in a cache line of its own. So no line is contended, however many
// cores there are, and a worker knows what it will do next and can prefetch for it. One that runs out takes half of
// what a neighbour on its node has left.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/trace.h"

namespace hm {

struct Range {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
};

struct Node {
    int memory;  // the system's number for it, or -1 to leave placement to the system
    std::vector<int> cpus;
};

class Pool {
public:
    // One thread for each CPU. The very first is whichever thread calls for_each.
    explicit Pool(const std::vector<Node>& nodes);
    ~Pool();

    int threads() const { return static_cast<int>(workers_.size()); }
    int nodes() const { return static_cast<int>(teams_.size()); }
    int threads_on(int node) const { return teams_[node].size(); }

    // The number of tasks begun so far, in all jobs. It grows within a long job too, and any thread may ask.
    int64_t tasks() const {
        int64_t begun = 0;
        for (const Worker& worker : workers_) begun += worker.begun.load(std::memory_order_relaxed);
        return begun;
    }

    // While there is a trace, all tasks run on the calling thread, which times them.
    std::optional<Trace> trace;
    // Names the work that follows, for a trace.
    void label(const char* name, int64_t read_bytes = 0) {
        if (trace) trace->label(name, read_bytes);
    }

    // The node's part of [0, size), in proportion to its threads.
    Range share(int64_t size, int node) const {
        const auto cut = [&](int64_t worker) { return (worker * size + threads() - 1) / threads(); };
        return {cut(teams_[node].begin), cut(teams_[node].end)};
    }

    // Runs work(node, task) on that node's threads for every task in [0, count(node)), and rethrows the first
    // exception. It waits for tasks and not for threads, so a descheduled worker delays little unless it is in one.
    template <class Count, class Work>
    void for_each_on_nodes(const Count& count, const Work& work) {
        if (trace) return trace->run(nodes(), count, work);
        work_ = &work;
        call_ = [](const void* erased, int node, int64_t task) { (*static_cast<const Work*>(erased))(node, task); };
        for (int node = 0; node < nodes(); ++node) deal(node, count(node));
        finish();
    }

    template <class Work>
    void for_each(int64_t tasks, const Work& work) {
        if (tasks == 1) return work(0);
        for_each_on_nodes([&](int node) { return share(tasks, node).size(); },
                          [&](int node, int64_t task) { work(share(tasks, node).begin + task); });
    }

    // Makes the calling thread the pool's first worker for a while: excludes other callers, pins the thread, and gives
    // it its own affinity back afterwards, because threads that it starts later would inherit the pin.
    class Lease {
    public:
        explicit Lease(Pool& pool);
        ~Lease();

    private:
        std::lock_guard<std::mutex> lock_;
        std::vector<unsigned long> affinity_;
    };

    // Pins the calling thread for good. A thread that takes one lease after another is then not moved for each.
    void pin_caller() const;
    // Sends the workers to sleep until the next job, which is known to be a while away.
    void rest() { is_resting_.store(true, std::memory_order_relaxed); }

private:
    // 128 bytes apart: Kunpeng's L3 lines are that long, and x86 fetches lines in pairs.
    struct Worker {
        // Runs of tasks: the next in the low half, the end in the high one. Only the caller refills the first, and
        // only this worker the second.
        alignas(128) std::atomic<uint64_t> dealt{0};
        std::atomic<uint64_t> stolen{0};
        std::atomic<int64_t> begun{0};
        alignas(128) std::atomic<int64_t> finished{0};  // in all jobs so far
        int node = 0, cpu = 0;
        std::thread thread;
    };

    void deal(int node, int64_t tasks);
    void finish();
    void run_and_steal(int self);
    int64_t run_all(std::atomic<uint64_t>& run, Worker& worker);
    bool steal(int self);
    void await_tasks(const Worker& worker);
    void stop();

    std::vector<Worker> workers_;
    std::vector<Range> teams_;  // each node's workers
    std::mutex lease_mutex_;

    // The job is written before its tasks are released, and read only by a thread that has acquired one of them.
    alignas(128) const void* work_ = nullptr;
    void (*call_)(const void*, int, int64_t) = nullptr;
    alignas(128) int64_t dealt_ = 0;  // in all jobs so far
    std::atomic<int> sleepers_{0};
    alignas(128) std::atomic<bool> stopping_{false};
    std::atomic<bool> is_resting_{false};
    std::mutex mutex_;  // guards error_ and falling asleep
    std::condition_variable wake_;
    std::exception_ptr error_;
};

}  // namespace hm
