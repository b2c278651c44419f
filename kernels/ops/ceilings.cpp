#include "ops/ceilings.h"

#include <cstring>

#include "runtime/stopwatch.h"

namespace hm {
namespace {

// Not a power of two, so that a task's streams fall in different cache sets.
constexpr size_t kPiece = (4 << 20) + 8 * 37 * 64;

}  // namespace

BandwidthProbe::BandwidthProbe(Context& context, size_t bytes)
    : pieces_(ceil_div(bytes, kPiece)), buffer_(map_huge_pages(pieces_ * kPiece)) {
    // A task keeps to its node, so each piece is read where it was first written.
    context.pool.for_each(pieces_, [&](int64_t piece) { std::memset(buffer_.get() + piece * kPiece, 1, kPiece); });
}

double BandwidthProbe::measure(Context& context) const {
    double best = 0;
    for (int streams : {1, 2, 4, 8}) {
        const Stopwatch clock;
        context.pool.for_each(
            pieces_, [&](int64_t piece) { context.isa.read_streams(buffer_.get() + piece * kPiece, kPiece, streams); });
        best = std::max(best, pieces_ * kPiece / clock.seconds());
    }
    return best;
}

double int8_rate(Context& context) {
    constexpr int64_t kRepeats = 1 << 18;
    const int64_t tasks = 32 * context.pool.threads(), products = kRepeats * context.isa.peak_int8_loop(1);
    const Stopwatch clock;
    context.pool.for_each(tasks, [&](int64_t) { context.isa.peak_int8_loop(kRepeats); });
    return tasks * products / clock.seconds();
}

}  // namespace hm
