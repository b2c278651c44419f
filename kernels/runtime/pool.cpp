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

// A run of tasks is one word, so that one compare-and-swap can take from either end.
uint64_t packed(uint64_t next, uint64_t end) { return end << 32 | next; }
int64_t left_in(uint64_t tasks) { return (tasks >> 32) - static_cast<uint32_t>(tasks); }

size_t count_cpus(const std::vector<Node>& nodes) {
    const Mask allowed = own_affinity();
    size_t count = 0;
    for (const Node& node : nodes) {
        if (node.cpus.empty()) throw std::invalid_argument("a node needs at least one CPU");
        for (int cpu : node.cpus)
            if (cpu < 0 || cpu >= kMaxCpus || !(allowed[cpu / kWordBits] >> cpu % kWordBits & 1))
                throw std::invalid_argument("CPU " + std::to_string(cpu) + " is outside this process's allowed set");
        count += node.cpus.size();
    }
    if (count == 0) throw std::invalid_argument("a pool needs at least one CPU");
    return count;
}

}  // namespace

Pool::Pool(const std::vector<Node>& nodes) : workers_(count_cpus(nodes)) {
    int at = 0;
    for (const Node& node : nodes) {
        teams_.push_back({at, at + static_cast<int>(node.cpus.size())});
        for (int cpu : node.cpus) {
            workers_[at].node = teams_.size() - 1;
            workers_[at++].cpu = cpu;
        }
    }
    try {
        for (int self = 1; self < threads(); ++self) {
            Worker& worker = workers_[self];
            worker.thread = std::thread([this, self] {
                while (true) {
                    await_tasks(workers_[self]);
                    if (stopping_) return;
                    run_and_steal(self);
                }
            });
            pthread_setname_np(worker.thread.native_handle(), "hm-worker");
            if (int code = pin(worker.thread.native_handle(), worker.cpu))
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
    for (Worker& worker : workers_)
        if (worker.thread.joinable()) worker.thread.join();
}

void Pool::deal(int node, int64_t tasks) {
    const Range team = teams_[node];
    const auto cut = [&](int64_t i) { return (i * tasks + team.size() - 1) / team.size(); };
    for (int64_t i = 0; i < team.size(); ++i)
        if (cut(i) < cut(i + 1))
            workers_[team.begin + i].dealt.store(packed(cut(i), cut(i + 1)), std::memory_order_release);
    dealt_ += tasks;
}

void Pool::finish() {
    if (is_resting_.load(std::memory_order_relaxed)) is_resting_.store(false, std::memory_order_relaxed);
    // Both this and await_tasks read-modify-write `sleepers_`, so the later of the two sees all that came before the
    // earlier. Either we see that a worker sleeps, or that worker sees its new tasks.
    if (sleepers_.fetch_add(0, std::memory_order_acq_rel) > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    const auto all_finished = [&] {
        int64_t finished = 0;
        for (const Worker& worker : workers_) finished += worker.finished.load(std::memory_order_acquire);
        return finished == dealt_;
    };
    do run_and_steal(0);
    while (!spin(all_finished));
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

int64_t Pool::run_all(std::atomic<uint64_t>& run, Worker& worker) {
    int64_t done = 0;
    for (uint64_t tasks = run.load(std::memory_order_relaxed); left_in(tasks) > 0;) {
        if (!run.compare_exchange_weak(tasks, tasks + 1, std::memory_order_acquire)) continue;
        worker.begun.store(worker.begun.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
        try {
            call_(work_, worker.node, static_cast<uint32_t>(tasks++));
        } catch (...) {
            std::lock_guard lock(mutex_);
            if (!error_) error_ = std::current_exception();
        }
        ++done;
    }
    return done;
}

void Pool::run_and_steal(int self) {
    Worker& worker = workers_[self];
    int64_t done = run_all(worker.dealt, worker);
    while (steal(self)) done += run_all(worker.stolen, worker);
    if (done) worker.finished.fetch_add(done, std::memory_order_release);
}

// Looks for a victim 1, 2, 4, ... workers ahead. That reads few cache lines, and one worker's excess still spreads
// over the whole node in a few steals.
bool Pool::steal(int self) {
    const Range team = teams_[workers_[self].node];
    for (int64_t distance = 1; distance < team.size(); distance *= 2) {
        Worker& victim = workers_[team.begin + (self - team.begin + distance) % team.size()];
        for (std::atomic<uint64_t>* run : {&victim.dealt, &victim.stolen})
            for (uint64_t tasks = run->load(std::memory_order_relaxed); left_in(tasks) > 0;) {
                const uint64_t end = tasks >> 32, middle = end - (left_in(tasks) + 1) / 2;
                if (!run->compare_exchange_weak(tasks, packed(static_cast<uint32_t>(tasks), middle),
                                                std::memory_order_acquire))
                    continue;
                workers_[self].stolen.store(packed(middle, end), std::memory_order_release);
                return true;
            }
    }
    return false;
}

void Pool::await_tasks(const Worker& worker) {
    // A worker whose tasks were all stolen has missed nothing, but should not sleep in the middle of a step.
    const uint64_t last = worker.dealt.load(std::memory_order_relaxed);
    const auto has_news = [&] {
        return left_in(last) > 0 || worker.dealt.load(std::memory_order_relaxed) != last || stopping_;
    };
    spin_a_while([&] { return has_news() || is_resting_.load(std::memory_order_relaxed); });
    if (has_news()) return;
    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1, std::memory_order_acq_rel);
    // No predicate: a worker that wakes too late for this job should spin for the next one, not sleep again.
    if (!has_news()) wake_.wait(lock);
    sleepers_.fetch_sub(1, std::memory_order_relaxed);
}

// Fails only if the cpuset has shrunk since start, and then the kernel has moved the workers too.
void Pool::pin_caller() const { pin(pthread_self(), workers_[0].cpu); }

Pool::Lease::Lease(Pool& pool) : lock_(pool.lease_mutex_), affinity_(own_affinity()) { pool.pin_caller(); }

Pool::Lease::~Lease() { set_affinity(pthread_self(), affinity_); }

}  // namespace hm
