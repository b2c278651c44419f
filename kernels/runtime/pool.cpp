#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>

#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "runtime/spin.h"

namespace hm {
namespace {

// cpu_set_t stops at 1,024 CPUs, so masks are sized here.
using Mask = std::vector<unsigned long>;
constexpr int kMaxCpus = 8192, kWordBits = 8 * sizeof(unsigned long);

int set_affinity(pthread_t thread, const Mask& mask) {
    return pthread_setaffinity_np(thread, kMaxCpus / 8, reinterpret_cast<const cpu_set_t*>(mask.data()));
}

Mask own_affinity() {
    Mask mask(kMaxCpus / kWordBits);
    pthread_getaffinity_np(pthread_self(), kMaxCpus / 8, reinterpret_cast<cpu_set_t*>(mask.data()));
    return mask;
}

int pin(pthread_t thread, int cpu) {
    Mask mask(kMaxCpus / kWordBits);
    mask[cpu / kWordBits] = 1ul << cpu % kWordBits;
    return set_affinity(thread, mask);
}

}  // namespace

Pool::Pool(std::vector<int> cpus) : cpus_(std::move(cpus)) {
    if (cpus_.empty()) throw std::invalid_argument("a pool needs at least one CPU");
    const Mask allowed = own_affinity();
    for (int cpu : cpus_)
        if (cpu < 0 || cpu >= kMaxCpus || !(allowed[cpu / kWordBits] >> cpu % kWordBits & 1))
            throw std::invalid_argument("CPU " + std::to_string(cpu) + " is outside this process's allowed set");
    try {
        for (size_t i = 1; i < cpus_.size(); ++i) {
            workers_.emplace_back([this] {
                for (await_job(); !stopping_; await_job()) take_tasks();
            });
            pthread_setname_np(workers_.back().native_handle(), "hm-worker");
            if (int code = pin(workers_.back().native_handle(), cpus_[i]))
                throw std::system_error(code, std::generic_category(), "cannot pin a worker thread");
        }
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::run(int64_t tasks, const void* work, Call call) {
    work_ = work;
    call_ = call;
    tasks_ = tasks;
    finished_.store(0, std::memory_order_relaxed);
    // Sequentially consistent, like the two accesses in await_job: either we see the sleeper or it sees the job.
    unclaimed_ = tasks;
    if (sleepers_ > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    take_tasks();
    while (!spin([&] { return finished_.load(std::memory_order_acquire) == tasks; })) continue;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Pool::take_tasks() {
    int64_t taken = 0;
    for (int64_t left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++taken) {
        try {
            call_(work_, tasks_ - left);
        } catch (...) {
            std::lock_guard lock(mutex_);
            if (!error_) error_ = std::current_exception();
        }
    }
    if (taken) finished_.fetch_add(taken, std::memory_order_release);
}

void Pool::await_job() {
    const auto has_news = [&] { return unclaimed_ > 0 || stopping_; };
    if (spin_a_while(has_news)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // No predicate: a worker that wakes too late for this job should spin for the next one, not sleep again.
    if (!has_news()) wake_.wait(lock);
    --sleepers_;
}

Pool::Lease::Lease(Pool& pool) : lock_(pool.lease_mutex_), affinity_(own_affinity()) {
    // Fails only if the cpuset has shrunk since start, and then the kernel has moved the workers too.
    pin(pthread_self(), pool.cpus_[0]);
}

Pool::Lease::~Lease() { set_affinity(pthread_self(), affinity_); }

}  // namespace hm
