// Each test is a program that exits with 0, with 1 on a failure, or with kSkipped.
#pragma once

#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <vector>

constexpr int kSkipped = 77;

#define EXPECT(condition)                                                        \
    if (!(condition)) {                                                          \
        std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
        std::exit(1);                                                            \
    }

template <class Work>
bool throws(Work work) {
    try {
        work();
    } catch (const std::exception&) {
        return true;
    }
    return false;
}

// `threads` allowed CPUs, repeated if there are too few.
inline std::vector<int> some_cpus(size_t threads) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    std::vector<int> cpus;
    for (int cpu = 0; cpus.size() < threads; cpu = (cpu + 1) % CPU_SETSIZE)
        if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    return cpus;
}
