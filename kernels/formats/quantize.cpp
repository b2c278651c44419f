// A K-quant block is fitted in two stages. First each group gets its best real-valued grid: try several spans, round
// to each, and refit by least squares. Then the grids snap to the block's integer scales, where the neighbours of the
// nearest integer compete on true error. Four groups are fitted at once, one to a vector lane, in instructions that
// every x86-64 and Arm CPU has, so all machines write the same bytes.
#include "formats/quantize.h"

#include <algorithm>
#include <initializer_list>

#include "formats/half.h"

namespace hm {
namespace {

constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(4 * kLanes)));

Lanes all(float value) { return Lanes{} + value; }
Lanes min(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes max(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes inverse(Lanes x) { return x * x > 1e-36f ? 1 / x : all(0); }

Lanes round_within(Lanes x, float low, float high) {
    constexpr float kShift = 0x1.8p23f;  // adding it pushes the fraction out of the mantissa
    return (min(max(x, all(low)), all(high)) + kShift) - kShift;
}

// The values step * level - offset.
struct Grid {
    Lanes step, offset;
};

// Four groups of Size weights, to be rounded to levels Low..High.
template <int Size, int Low, int High>
struct Groups {
    Lanes x[Size], lowest, highest;

    void load(const float* weights) {
        for (int i = 0; i < Size; ++i)
            for (int lane = 0; lane < kLanes; ++lane) x[i][lane] = weights[lane * Size + i];
        lowest = highest = x[0];
        for (Lanes value : x) {
            lowest = min(lowest, value);
            highest = max(highest, value);
        }
    }

    template <class Visit>
    void round_to(Grid grid, Visit visit) const {
        const Lanes per_step = inverse(grid.step);
        for (int i = 0; i < Size; ++i) visit(i, round_within((x[i] + grid.offset) * per_step, Low, High));
    }

    Lanes error(Grid grid) const {
        Lanes sum{};
        round_to(grid, [&](int i, Lanes level) {
            const Lanes miss = grid.step * level - grid.offset - x[i];
            sum += miss * miss;
        });
        return sum;
    }

    // The least-squares grid for the levels that `grid` rounds to. Unsigned levels get an offset, never negative.
    Grid refit(Grid grid) const {
        Lanes l{}, ll{}, lx{}, sum{};  // the sums of the levels, their squares, their products with x, and x
        round_to(grid, [&](int i, Lanes level) {
            l += level;
            ll += level * level;
            lx += level * x[i];
            sum += x[i];
        });
        const Lanes through_zero = lx * inverse(ll);
        if (Low < 0) return {through_zero, all(0)};
        constexpr float n = Size;
        const Lanes step = max((n * lx - l * sum) * inverse(n * ll - l * l), all(0));
        const Lanes offset = (step * l - sum) / n;
        return {offset > 0 ? step : max(through_zero, all(0)), max(offset, all(0))};
    }

    void levels(Grid grid, int* out) const {
        round_to(grid, [&](int i, Lanes level) {
            for (int lane = 0; lane < kLanes; ++lane) out[lane * Size + i] = static_cast<int>(level[lane]) - Low;
        });
    }
};

// Keeps, lane by lane, the candidate with the least error.
struct Best {
    Grid grid{};
    Lanes error = all(INFINITY);

    void offer(Grid candidate, Lanes candidate_error) {
        const auto better = candidate_error < error;
        grid = {better ? candidate.step : grid.step, better ? candidate.offset : grid.offset};
        error = min(candidate_error, error);
    }
};

// The unit in which `largest` counts `count`, rounded away from zero so that tiny blocks keep a nonzero one.
Half unit_for(float largest, float count) {
    const Half unit = float_to_half(largest / count);
    const float size = std::fabs(half_to_float(unit));
    return size < std::fabs(largest / count) && size < kHalfMax ? unit + 1 : unit;
}

}  // namespace

void quantize_q8_0(const float* weights, uint8_t* out) {
    float largest = 0;
    for (int i = 0; i < 32; ++i) largest = std::max(largest, std::fabs(weights[i]));
    BlockQ8_0 block{unit_for(largest, 127), {}};
    const Lanes per_step = inverse(all(half_to_float(block.d)));
    for (int i = 0; i < 32; i += kLanes) {
        Lanes x;
        std::memcpy(&x, weights + i, sizeof x);
        const Lanes level = round_within(x * per_step, -127, 127);
        for (int lane = 0; lane < kLanes; ++lane) block.q[i + lane] = static_cast<int8_t>(level[lane]);
    }
    std::memcpy(out, &block, sizeof block);
}

void quantize_q4_k(const float* weights, uint8_t* out) {
    Groups<32, 0, 15> groups[2];
    Best fitted[2];
    float largest_step = 0, largest_offset = 0;
    for (int part = 0; part < 2; ++part) {
        auto& group = groups[part];
        group.load(weights + 128 * part);
        const Lanes bottom = min(group.lowest, all(0)), span = group.highest - bottom;
        // How many steps the lowest and the highest weight lie beyond the ends of the grid.
        for (float below : {-0.25f, 0.1f, 0.45f})
            for (float above : {-0.25f, 0.1f, 0.45f}) {
                const Lanes step = span / (15 + below + above);
                const Grid grid = group.refit({step, -bottom - below * step});
                fitted[part].offer(grid, group.error(grid));
            }
        for (int lane = 0; lane < kLanes; ++lane) {
            largest_step = std::max(largest_step, fitted[part].grid.step[lane]);
            largest_offset = std::max(largest_offset, fitted[part].grid.offset[lane]);
        }
    }

    BlockQ4_K block{unit_for(largest_step, 63), unit_for(largest_offset, 63), {}, {}};
    const Lanes d = all(half_to_float(block.d)), dmin = all(half_to_float(block.dmin));
    int levels[256];
    Best counts[2];  // grids in units of d and dmin
    for (int part = 0; part < 2; ++part) {
        const Lanes scale = fitted[part].grid.step * inverse(d), offset = fitted[part].grid.offset * inverse(dmin);
        for (float scale_nudge : {0, -1, 1})
            for (float offset_nudge : {0, -1, 1}) {
                const Grid count{round_within(scale + scale_nudge, 0, 63), round_within(offset + offset_nudge, 0, 63)};
                counts[part].offer(count, groups[part].error({d * count.step, dmin * count.offset}));
            }
        groups[part].levels({d * counts[part].grid.step, dmin * counts[part].grid.offset}, levels + 128 * part);
    }

    for (int lane = 0; lane < kLanes; ++lane) {
        const int late_scale = counts[1].grid.step[lane], late_min = counts[1].grid.offset[lane];
        block.scales[lane] = static_cast<int>(counts[0].grid.step[lane]) | (late_scale >> 4) << 6;
        block.scales[lane + 4] = static_cast<int>(counts[0].grid.offset[lane]) | (late_min >> 4) << 6;
        block.scales[lane + 8] = (late_scale & 15) | (late_min & 15) << 4;
    }
    for (int i = 0; i < 128; ++i) block.q[i] = levels[i / 32 * 64 + i % 32] | levels[i / 32 * 64 + 32 + i % 32] << 4;
    std::memcpy(out, &block, sizeof block);
}

void quantize_q6_k(const float* weights, uint8_t* out) {
    Groups<16, -32, 31> groups[4];
    Best fitted[4];
    float largest_step = 0;  // by size, with its sign
    for (int part = 0; part < 4; ++part) {
        auto& group = groups[part];
        group.load(weights + 64 * part);
        // The extreme weight goes to the negative end, which has one level more.
        const Lanes extreme = -group.lowest > group.highest ? group.lowest : group.highest;
        for (float level = -32.5f; level < -28; level += 0.5f) {
            const Grid grid = group.refit({extreme / level, all(0)});
            fitted[part].offer(grid, group.error(grid));
        }
        for (int lane = 0; lane < kLanes; ++lane)
            if (std::fabs(fitted[part].grid.step[lane]) > std::fabs(largest_step))
                largest_step = fitted[part].grid.step[lane];
    }

    BlockQ6_K block{{}, {}, {}, unit_for(largest_step, -128)};
    const Lanes d = all(half_to_float(block.d));
    int levels[256];
    for (int part = 0; part < 4; ++part) {
        Best count;
        for (float nudge : {0, -1, 1}) {
            const Lanes scale = round_within(fitted[part].grid.step * inverse(d) + nudge, -128, 127);
            count.offer({scale, all(0)}, groups[part].error({d * scale, all(0)}));
        }
        groups[part].levels({d * count.grid.step, all(0)}, levels + 64 * part);
        for (int lane = 0; lane < kLanes; ++lane) block.scales[kLanes * part + lane] = count.grid.step[lane];
    }

    for (int half = 0; half < 2; ++half)
        for (int run = 0; run < 4; ++run)
            for (int i = 0; i < 32; ++i) {
                const int level = levels[128 * half + 32 * run + i];
                block.low[64 * half + 32 * (run % 2) + i] |= (level & 15) << (run / 2 * 4);
                block.high[32 * half + i] |= (level >> 4) << (2 * run);
            }
    std::memcpy(out, &block, sizeof block);
}

}  // namespace hm
