#include <future>

#include "ops/handoff.h"
#include "tests/expect.h"

using hm::Handoff;

// As a card's stream does.
void submit_and_wait(Handoff::Flags& flags) {
    flags.is_submitted = 1;
    while (!flags.is_done) std::this_thread::yield();
}

void test_flags(const std::shared_ptr<hm::Context>& context) {
    int runs = 0;
    hm::Graph counting(context), stuck(context);
    counting.add("test", [&](hm::Context&) { ++runs; });
    std::promise<void> release;
    stuck.add("test", [&](hm::Context&) { release.get_future().wait(); });
    Handoff::Flags flags[2];
    Handoff handoff(context->pool, 1);
    const Handoff::Job first{&handoff, &counting, &flags[0]}, second{&handoff, &counting, &flags[1]};
    for (int round = 0; round < 200; ++round) {
        handoff.watch({&first, &second});
        if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        EXPECT(runs == 2 * round);
        submit_and_wait(flags[0]);
        EXPECT(runs == 2 * round + 1 && !flags[1].is_done);
        submit_and_wait(flags[1]);
        EXPECT(handoff.status().collected == runs && handoff.status().error.empty());
    }

    const Handoff::Job stick{&handoff, &stuck, &flags[0]};
    handoff.watch({&stick, &second});
    for (Handoff::Flags& each : flags) submit_and_wait(each);
    EXPECT(!handoff.status().error.empty() && handoff.status().collected == 400);
    release.set_value();
    while (handoff.status().collected < 402) std::this_thread::yield();
    EXPECT(runs == 400);
}

int main() {
    const auto context = std::make_shared<hm::Context>(some_nodes({2}), hm::kScalar);
    test_flags(context);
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
