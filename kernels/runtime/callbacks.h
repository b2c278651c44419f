// The thread on which CANN runs a stream's callbacks. torch_npu has one from 2.9 on, but behind a private call, and
// 2.8 has none. The runtime's functions come as addresses, so that building needs no CANN.
#pragma once

#include <pthread.h>

#include <atomic>
#include <future>
#include <stdexcept>
#include <string>
#include <thread>

namespace hm {

class CallbackThread {
public:
    using SetContext = int (*)(void* context);  // aclrtSetCurrentContext
    using Process = int (*)(int timeout_ms);    // aclrtProcessReport

    CallbackThread(SetContext set_context, void* context, Process process) {
        std::promise<int> started;
        auto status = started.get_future();
        thread_ = std::thread([=, started = std::move(started)]() mutable {
            const int code = set_context(context);
            started.set_value(code);
            while (!code && !stopping_) process(100);  // fails whenever it times out, which is routine
        });
        if (const int code = status.get()) {
            thread_.join();
            throw std::runtime_error("aclrtSetCurrentContext failed with code " + std::to_string(code));
        }
        pthread_setname_np(thread_.native_handle(), "hm-callbacks");
    }

    ~CallbackThread() {
        stopping_ = true;
        thread_.join();
    }

    uint64_t id() { return thread_.native_handle(); }

private:
    std::atomic<bool> stopping_{false};
    std::thread thread_;
};

}  // namespace hm
