#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "runtime/pool.h"
#include "tests/expect.h"

using namespace std::chrono_literals;

// Plain counters, so that ThreadSanitizer checks the pool's ordering.
void every_task_runs_once(hm::Pool& pool) {
    for (int job = 0; job < 3000; ++job) {
        std::vector<int> runs(job % 37);
        pool.for_each(runs.size(), [&](int64_t task) { ++runs[task]; });
        for (int count : runs) EXPECT(count == 1);
        if (job % 500 == 0) std::this_thread::sleep_for(10ms);  // let the workers fall asleep
    }
}

int sleeping_workers() {
    int count = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string id, name, state;
        std::ifstream(task.path() / "stat") >> id >> name >> state;
        count += name == "(hm-worker)" && state == "S";
    }
    return count;
}

int own_cpu_count() {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    return CPU_COUNT(&allowed);
}

int main() {
    const int allowed = own_cpu_count();
    hm::Pool pool(some_nodes({4}));
    {
        hm::Pool::Lease lease(pool);
        every_task_runs_once(pool);
        EXPECT(throws([&] {
            pool.for_each(9, [](int64_t task) {
                if (task == 5) throw std::runtime_error("task failed");
            });
        }));
        every_task_runs_once(pool);

        // These hang, and the test times out, unless the workers sleep when idle and all wake for a job.
        while (sleeping_workers() < 3) std::this_thread::sleep_for(5ms);
        std::atomic<int> arrived{0};
        pool.for_each(4, [&](int64_t) {
            EXPECT(own_cpu_count() == 1);
            for (++arrived; arrived < 4;) std::this_thread::yield();
        });
    }
    EXPECT(own_cpu_count() == allowed);

    // A node's tasks run only on its own threads, however unevenly they are dealt.
    hm::Pool nodes(some_nodes({3, 1, 5}));
    every_task_runs_once(nodes);
    for (int job = 0; job < 300; ++job)
        nodes.for_each_on_nodes([&](int node) { return (job + 7 * node) % 23; },
                                [](int node, int64_t) {
                                    thread_local const int home = node;
                                    EXPECT(node == home);
                                });
    EXPECT(throws([] { hm::Pool(std::vector{hm::Node{-1, {8000}}}); }));
}
