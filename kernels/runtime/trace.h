// A record of the pool's jobs, with the time of each task on one core. tools/many_cores.py replays it on paper.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/stopwatch.h"

namespace hm {

struct TracedJob {
    std::string label;
    int64_t read_bytes;                        // from memory, by all of its tasks
    double serial_seconds;                     // on the calling thread, before its tasks began
    std::vector<std::vector<double>> seconds;  // of each task, by node; empty if there was only serial work
};

class Trace {
public:
    void label(const char* name, int64_t read_bytes) {
        jobs.push_back({label_, 0, clock_.seconds(), {}});
        label_ = name;
        read_bytes_ = read_bytes;
        clock_ = {};
    }

    // Runs the tasks one after another.
    template <class Count, class Work>
    void run(int nodes, const Count& count, const Work& work) {
        TracedJob job{label_, read_bytes_, clock_.seconds(), std::vector<std::vector<double>>(nodes)};
        for (int node = 0; node < nodes; ++node)
            for (int64_t task = 0, tasks = count(node); task < tasks; ++task) {
                const Stopwatch clock;
                work(node, task);
                job.seconds[node].push_back(clock.seconds());
            }
        jobs.push_back(std::move(job));
        clock_ = {};
    }

    std::vector<TracedJob> jobs;

private:
    const char* label_ = "between steps";
    int64_t read_bytes_ = 0;
    Stopwatch clock_;
};

}  // namespace hm
