#include "ops/ceilings.h"

#include <cmath>
#include <cstring>

#include "runtime/stopwatch.h"

namespace hm {
namespace {

template <class Work>
double best_seconds(int rounds, const Work& work) {
    double best = INFINITY;
    for (int round = 0; round < rounds; ++round) {
        const Stopwatch clock;
        work();
        best = std::min(best, clock.seconds());
    }
    return best;
}

}  // namespace

double read_bandwidth(Context& context, size_t bytes, int rounds) {
    // Not a power of two, so that a task's streams fall in different cache sets.
    constexpr size_t kPiece = (4 << 20) + 8 * 37 * 64;
    const int64_t pieces = ceil_div(bytes, kPiece);
    const auto buffer = map_huge_pages(pieces * kPiece);
    // A task keeps to its node, so each piece is read where it was first written.
    context.pool.for_each(pieces, [&](int64_t piece) { std::memset(buffer.get() + piece * kPiece, 1, kPiece); });
    double best = 0;
    for (int streams : {1, 2, 4, 8}) {
        const auto read = [&](int64_t piece) {
            context.isa.read_streams(buffer.get() + piece * kPiece, kPiece, streams);
        };
        best = std::max(best, pieces * kPiece / best_seconds(rounds, [&] { context.pool.for_each(pieces, read); }));
    }
    return best;
}

double int8_rate(Context& context, int rounds) {
    constexpr int64_t kRepeats = 1 << 20;
    const int64_t tasks = 32 * context.pool.threads(), products = kRepeats * context.isa.peak_int8_loop(1);
    const auto multiply = [&](int64_t) { context.isa.peak_int8_loop(kRepeats); };
    return tasks * products / best_seconds(rounds, [&] { context.pool.for_each(tasks, multiply); });
}

}  // namespace hm
