// Each test is a program that exits with 0, with 1 on a failure, or with kSkipped.
#pragma once

#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <vector>

#include "runtime/pool.h"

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

// Logical nodes with so many threads each, on the allowed CPUs, which repeat if there are too few.
inline std::vector<hm::Node> some_nodes(const std::vector<size_t>& threads) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    std::vector<hm::Node> nodes;
    int cpu = 0;
    for (size_t count : threads)
        for (nodes.push_back({-1, {}}); nodes.back().cpus.size() < count; cpu = (cpu + 1) % CPU_SETSIZE)
            if (CPU_ISSET(cpu, &allowed)) nodes.back().cpus.push_back(cpu);
    return nodes;
}
