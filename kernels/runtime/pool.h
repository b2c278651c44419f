// The one thread pool: pinned workers that take tasks from a counter, spin briefly between jobs, then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace hm {

class Pool {
public:
    // One thread for each entry of `cpus`. The first is whichever thread calls for_each.
    explicit Pool(std::vector<int> cpus);
    ~Pool();

    int threads() const { return static_cast<int>(cpus_.size()); }

    // Runs work(task) for every task in [0, tasks) and rethrows the first exception. It waits for the tasks and not
    // for the threads, so a worker that is asleep or descheduled delays nobody unless it holds a task.
    template <class Work>
    void for_each(int64_t tasks, const Work& work) {
        if (tasks == 1) return work(0);
        run(tasks, &work, [](const void* erased, int64_t task) { (*static_cast<const Work*>(erased))(task); });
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

private:
    using Call = void (*)(const void*, int64_t);

    void run(int64_t tasks, const void* work, Call call);
    void take_tasks();
    void await_job();
    void stop();

    std::vector<int> cpus_;
    std::vector<std::thread> workers_;
    std::mutex lease_mutex_;

    // The job is read only by a thread that holds one of its tasks, so it cannot change under a reader.
    alignas(64) const void* work_ = nullptr;
    Call call_ = nullptr;
    int64_t tasks_ = 0;
    alignas(64) std::atomic<int64_t> unclaimed_{0};
    alignas(64) std::atomic<int64_t> finished_{0};

    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;  // guards error_ and falling asleep
    std::condition_variable wake_;
    std::exception_ptr error_;
};

}  // namespace hm
