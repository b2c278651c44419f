#include "ops/handoff.h"

#include <pthread.h>

#include "runtime/spin.h"
#include "runtime/stopwatch.h"

namespace hm {

constexpr char kTimedOut[] = "no result within --watchdog-timeout";

Handoff::Handoff(const Pool& pool, double timeout_seconds) : timeout_(timeout_seconds) {
    thread_ = std::thread([state = state_, &pool] {
        pool.pin_caller();
        serve(*state);
    });
    pthread_setname_np(thread_.native_handle(), "hm-handoff");
}

Handoff::~Handoff() {
    std::unique_lock lock(state_->mutex);
    state_->stopping = true;
    const bool is_idle = state_->finished == state_->submitted;
    lock.unlock();
    state_->changed.notify_all();
    state_->stopped.notify_all();
    if (guard_.joinable()) guard_.join();
    if (is_idle)
        thread_.join();
    else
        thread_.detach();  // it may be stuck in a job
}

// Called with the mutex held.
void Handoff::fail(State& state, const std::string& error) {
    if (state.status.error.empty()) state.status.error = error;
    for (const Job& job : state.queue)
        if (job.flags) job.flags->is_done.store(1, std::memory_order_release);
}

void Handoff::serve(State& state) {
    constexpr auto kNap = std::chrono::microseconds(50);  // a prefill may keep the card busy for seconds
    const auto has_work = [&] { return state.finished < state.submitted; };
    for (;;) {
        spin_a_while(has_work);
        std::unique_lock lock(state.mutex);
        state.changed.wait(lock, [&] { return has_work() || state.stopping; });
        if (state.stopping) return;
        const Job job = state.queue.front();
        if (job.flags && state.status.error.empty()) {
            lock.unlock();
            const auto may_begin = [&] {
                return state.stopping || job.flags->is_submitted.load(std::memory_order_acquire);
            };
            if (!spin_a_while(may_begin))
                while (!may_begin()) std::this_thread::sleep_for(kNap);
            lock.lock();
            if (state.stopping) return;
            state.flagged_job_began = std::chrono::steady_clock::now();
        }
        std::string error = state.status.error;
        lock.unlock();
        const Stopwatch clock;
        try {
            if (error.empty()) job.graph->replay();
        } catch (const std::exception& failure) {
            error = failure.what();
        }
        lock.lock();
        if (!error.empty()) fail(state, error);
        state.queue.pop_front();
        state.status.working_seconds += clock.seconds();
        ++state.finished;
        if (job.flags) {
            state.flagged_job_began.reset();
            state.status.collected = state.finished;
            state.status.waiting_seconds += clock.seconds();  // at most: the card does not say when it began to wait
            if (state.status.error.empty()) job.flags->is_done.store(1, std::memory_order_release);
        }
        lock.unlock();
        state.changed.notify_all();
    }
}

void Handoff::guard() {
    State& state = *state_;
    std::unique_lock lock(state.mutex);
    while (!state.stopped.wait_for(lock, timeout_ / 4, [&] { return state.stopping.load(); }))
        if (state.flagged_job_began && std::chrono::steady_clock::now() - *state.flagged_job_began > timeout_)
            fail(state, kTimedOut);
}

void Handoff::watch(const std::vector<const Job*>& jobs) {
    if (!guard_.joinable()) guard_ = std::thread([this] { guard(); });
    std::unique_lock lock(state_->mutex);
    for (const Job* job : jobs) {
        require(job->flags, "the job has no flags");
        job->flags->is_submitted = 0;
        job->flags->is_done = !state_->status.error.empty();
        state_->queue.push_back(*job);
        ++state_->submitted;
    }
    lock.unlock();
    state_->changed.notify_all();
}

void Handoff::submit(void* erased) noexcept {
    const Job& job = *static_cast<Job*>(erased);
    State& state = *job.handoff->state_;
    std::unique_lock lock(state.mutex);
    state.queue.push_back(job);
    ++state.submitted;
    lock.unlock();
    state.changed.notify_all();
}

void Handoff::wait(void* erased) noexcept {
    const Handoff& self = *static_cast<Handoff*>(erased);
    State& state = *self.state_;
    const Stopwatch clock;
    const auto is_done = [&] { return state.finished == state.submitted; };
    spin_a_while(is_done);
    std::unique_lock lock(state.mutex);
    if (!state.changed.wait_for(lock, self.timeout_, [&] { return is_done() || !state.status.error.empty(); }))
        fail(state, kTimedOut);
    state.status.collected = state.finished;
    state.status.waiting_seconds += clock.seconds();
}

Handoff::Status Handoff::status() const {
    std::lock_guard lock(state_->mutex);
    return state_->status;
}

}  // namespace hm
