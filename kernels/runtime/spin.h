// Waiting without sleeping, for events that are microseconds away.
#pragma once

#include <sched.h>

#include <chrono>

namespace hm {

// Longer than the Python between two decode steps, so that threads sleep only when the engine is idle.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins for a few microseconds, then offers the core to whoever else wants it.
template <class Condition>
bool spin(const Condition& holds) {
    for (int i = 0; i < 256; ++i) {
        if (holds()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
    sched_yield();
    return false;
}

// Returns false when it is time to sleep instead.
template <class Condition>
bool spin_a_while(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(holds))
        if (std::chrono::steady_clock::now() > deadline) return false;
    return true;
}

}  // namespace hm
