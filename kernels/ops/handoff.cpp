#include "ops/handoff.h"

#include <pthread.h>

#include "runtime/spin.h"
#include "runtime/stopwatch.h"

namespace hm {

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
    if (is_idle)
        thread_.join();
    else
        thread_.detach();  // it may be stuck in a job
}

void Handoff::serve(State& state) {
    const auto has_work = [&] { return state.finished < state.submitted; };
    for (;;) {
        spin_a_while(has_work);
        std::unique_lock lock(state.mutex);
        state.changed.wait(lock, [&] { return has_work() || state.stopping; });
        if (state.stopping) return;
        Graph* graph = state.queue.front();
        state.queue.pop_front();
        std::string error = state.status.error;
        lock.unlock();
        const Stopwatch clock;
        try {
            if (error.empty()) graph->replay();
        } catch (const std::exception& failure) {
            error = failure.what();
        }
        lock.lock();
        if (state.status.error.empty()) state.status.error = error;
        state.status.working_seconds += clock.seconds();
        ++state.finished;
        lock.unlock();
        state.changed.notify_all();
    }
}

void Handoff::submit(void* erased) noexcept {
    const Job& job = *static_cast<Job*>(erased);
    State& state = *job.handoff->state_;
    std::unique_lock lock(state.mutex);
    state.queue.push_back(job.graph);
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
        state.status.error = "no result within --watchdog-timeout";
    state.status.collected = state.finished;
    state.status.waiting_seconds += clock.seconds();
}

Handoff::Status Handoff::status() const {
    std::lock_guard lock(state_->mutex);
    return state_->status;
}

}  // namespace hm
