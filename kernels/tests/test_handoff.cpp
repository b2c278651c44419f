#include <future>

#include "ops/handoff.h"
#include "tests/expect.h"

using hm::Handoff;

int main() {
    const auto context = std::make_shared<hm::Context>(some_nodes({2}), hm::kScalar);
    int runs = 0;  // plain, so that ThreadSanitizer checks the ordering
    hm::Graph counting(context), failing(context), stuck(context);
    counting.add("test", [&](hm::Context&) { ++runs; });
    failing.add("test", [](hm::Context&) { throw std::runtime_error("broken"); });
    std::promise<void> release, released;
    stuck.add("test", [&](hm::Context&) { release.get_future().wait(), released.set_value(); });

    Handoff handoff(context->pool, 60);
    Handoff::Job count{&handoff, &counting}, fail{&handoff, &failing};
    for (int round = 1; round <= 500; ++round) {
        if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));  // let it fall asleep
        Handoff::submit(&count);
        Handoff::submit(&count);
        Handoff::wait(&handoff);
        EXPECT(runs == 2 * round && handoff.status().collected == runs && handoff.status().error.empty());
    }
    Handoff::submit(&fail);
    Handoff::submit(&count);
    Handoff::wait(&handoff);
    EXPECT(handoff.status().error == "broken" && runs == 1000);

    Handoff impatient(context->pool, 0.2);
    Handoff::Job stick{&impatient, &stuck};
    Handoff::submit(&stick);
    Handoff::wait(&impatient);
    EXPECT(!impatient.status().error.empty() && impatient.status().collected == 0);
    release.set_value();
    released.get_future().wait();
    while (impatient.status().collected == 0) Handoff::wait(&impatient);
}
