// A K-quant block is fitted in two stages. First each group gets its best real-valued grid: try several spans, round
// to each, and refit by least squares. Then the grids snap to the block's integer scales, where the neighbours of the
// nearest integer compete on true error. Four groups are fitted at once, one to a vector lane.
#include <initializer_list>

#include "formats/quantize.h"
#include "formats/rounding.h"

namespace hm {
namespace {

using namespace rounding;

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

// A block before its bits are packed: weight = d * scale * level - dmin * min. Levels count from their lowest.
struct Fit {
    Half d, dmin;
    int scales[16], mins[16], levels[256];
};

// Groups of Size weights with levels up to High, and with scales and mins up to MostScale.
template <int Size, int High, int MostScale>
Fit fit_with_mins(const float* weights) {
    constexpr int kParts = 256 / Size / kLanes;
    Groups<Size, 0, High> groups[kParts];
    Best fitted[kParts];
    float largest_step = 0, largest_offset = 0;
    for (int part = 0; part < kParts; ++part) {
        auto& group = groups[part];
        group.load(weights + kLanes * Size * part);
        const Lanes bottom = min(group.lowest, all(0)), span = group.highest - bottom;
        // How many steps the lowest and the highest weight lie beyond the ends of the grid.
        for (float below : {-0.25f, 0.1f, 0.45f})
            for (float above : {-0.25f, 0.1f, 0.45f}) {
                const Lanes step = span / (High + below + above);
                const Grid grid = group.refit({step, -bottom - below * step});
                fitted[part].offer(grid, group.error(grid));
            }
        for (int lane = 0; lane < kLanes; ++lane) {
            largest_step = std::max(largest_step, fitted[part].grid.step[lane]);
            largest_offset = std::max(largest_offset, fitted[part].grid.offset[lane]);
        }
    }

    Fit fit{unit_for(largest_step, MostScale), unit_for(largest_offset, MostScale), {}, {}, {}};
    const Lanes d = all(half_to_float(fit.d)), dmin = all(half_to_float(fit.dmin));
    for (int part = 0; part < kParts; ++part) {
        const Lanes scale = fitted[part].grid.step * inverse(d), offset = fitted[part].grid.offset * inverse(dmin);
        Best counts;  // a grid in units of d and dmin
        for (float scale_nudge : {0, -1, 1})
            for (float offset_nudge : {0, -1, 1}) {
                const Grid count{round_within(scale + scale_nudge, 0, MostScale),
                                 round_within(offset + offset_nudge, 0, MostScale)};
                counts.offer(count, groups[part].error({d * count.step, dmin * count.offset}));
            }
        groups[part].levels({d * counts.grid.step, dmin * counts.grid.offset}, fit.levels + kLanes * Size * part);
        for (int lane = 0; lane < kLanes; ++lane) {
            fit.scales[kLanes * part + lane] = counts.grid.step[lane];
            fit.mins[kLanes * part + lane] = counts.grid.offset[lane];
        }
    }
    return fit;
}

// Groups of 16 with levels from Low to -Low - 1, and scales from LowScale likewise. A group's extreme weight goes to
// the negative end, which has one level more. It is tried from half a level beyond that end, in steps of `stride`.
template <int Low, int LowScale>
Fit fit_centred(const float* weights, float stride) {
    Groups<16, Low, -Low - 1> groups[4];
    Best fitted[4];
    float largest_step = 0;  // by size, with its sign
    for (int part = 0; part < 4; ++part) {
        auto& group = groups[part];
        group.load(weights + 64 * part);
        const Lanes extreme = -group.lowest > group.highest ? group.lowest : group.highest;
        for (int trial = 0; trial < 9; ++trial) {
            const Grid grid = group.refit({extreme / (Low - 0.5f + trial * stride), all(0)});
            fitted[part].offer(grid, group.error(grid));
        }
        for (int lane = 0; lane < kLanes; ++lane)
            if (std::fabs(fitted[part].grid.step[lane]) > std::fabs(largest_step))
                largest_step = fitted[part].grid.step[lane];
    }

    Fit fit{unit_for(largest_step, LowScale), 0, {}, {}, {}};
    const Lanes d = all(half_to_float(fit.d));
    for (int part = 0; part < 4; ++part) {
        Best count;
        for (float nudge : {0, -1, 1}) {
            const Lanes scale = round_within(fitted[part].grid.step * inverse(d) + nudge, LowScale, -LowScale - 1);
            count.offer({scale, all(0)}, groups[part].error({d * scale, all(0)}));
        }
        groups[part].levels({d * count.grid.step, all(0)}, fit.levels + 64 * part);
        for (int lane = 0; lane < kLanes; ++lane) fit.scales[kLanes * part + lane] = count.grid.step[lane];
    }
    return fit;
}

// Packs two bits of each level, from bit `first` up.
void put_bit_pairs(const Fit& fit, int first, uint8_t (&q)[64]) {
    for (int i = 0; i < 256; ++i) q[i / 128 * 32 + i % 32] |= (fit.levels[i] >> first & 3) << (i / 32 % 4 * 2);
}

void put_bit(const Fit& fit, int bit, uint8_t (&high)[32]) {
    for (int i = 0; i < 256; ++i) high[i % 32] |= (fit.levels[i] >> bit & 1) << i / 32;
}

// All of a Q4_K block, and all but the fifth bits of a Q5_K one.
template <class Block>
Block with_six_bit_scales(const Fit& fit) {
    Block block{};
    block.d = fit.d;
    block.dmin = fit.dmin;
    for (int g = 0; g < 4; ++g) {
        const int late_scale = fit.scales[g + 4], late_min = fit.mins[g + 4];
        block.scales[g] = fit.scales[g] | (late_scale >> 4) << 6;
        block.scales[g + 4] = fit.mins[g] | (late_min >> 4) << 6;
        block.scales[g + 8] = (late_scale & 15) | (late_min & 15) << 4;
    }
    for (int i = 0; i < 256; ++i) block.q[i / 64 * 32 + i % 32] |= (fit.levels[i] & 15) << (i / 32 % 2 * 4);
    return block;
}

}  // namespace

void quantize_q2_k(const float* weights, uint8_t* out) {
    const Fit fit = fit_with_mins<16, 3, 15>(weights);
    BlockQ2_K block{{}, {}, fit.d, fit.dmin};
    for (int g = 0; g < 16; ++g) block.scales[g] = fit.scales[g] | fit.mins[g] << 4;
    put_bit_pairs(fit, 0, block.q);
    std::memcpy(out, &block, sizeof block);
}

void quantize_q3_k(const float* weights, uint8_t* out) {
    const Fit fit = fit_centred<-4, -32>(weights, 0.2f);
    BlockQ3_K block{{}, {}, {}, fit.d};
    for (int g = 0; g < 16; ++g) {
        const int scale = fit.scales[g] + 32;
        block.scales[g % 8] |= (scale & 15) << (g / 8 * 4);
        block.scales[8 + g % 4] |= (scale >> 4) << (g / 4 * 2);
    }
    put_bit_pairs(fit, 0, block.q);
    put_bit(fit, 2, block.high);
    std::memcpy(out, &block, sizeof block);
}

void quantize_q4_k(const float* weights, uint8_t* out) {
    const auto block = with_six_bit_scales<BlockQ4_K>(fit_with_mins<32, 15, 63>(weights));
    std::memcpy(out, &block, sizeof block);
}

void quantize_q5_k(const float* weights, uint8_t* out) {
    const Fit fit = fit_with_mins<32, 31, 63>(weights);
    auto block = with_six_bit_scales<BlockQ5_K>(fit);
    put_bit(fit, 4, block.high);
    std::memcpy(out, &block, sizeof block);
}

void quantize_q6_k(const float* weights, uint8_t* out) {
    const Fit fit = fit_centred<-32, -128>(weights, 0.5f);
    BlockQ6_K block{{}, {}, {}, fit.d};
    std::copy_n(fit.scales, 16, block.scales);
    for (int i = 0; i < 256; ++i) block.low[i / 128 * 64 + i % 64] |= (fit.levels[i] & 15) << (i / 64 % 2 * 4);
    put_bit_pairs(fit, 4, block.high);
    std::memcpy(out, &block, sizeof block);
}

}  // namespace hm
