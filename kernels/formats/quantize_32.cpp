// Blocks of 32 weights under one scale, for rows that are not a multiple of 256.
#include "formats/quantize.h"
#include "formats/rounding.h"

namespace hm {
namespace {

using namespace rounding;

struct Fit {
    Half d;
    int levels[32];
};

// Each lane tries another scale, at which the extreme weight is one of `ends`. nearest(x) rounds to the type's levels.
// Each scale is then refitted by least squares, and the best is kept.
template <size_t Rounds, class Nearest>
Fit fit_scale(const float* x, const Lanes (&ends)[Rounds], Nearest nearest) {
    const float extreme = *std::max_element(x, x + 32, [](float a, float b) { return std::fabs(a) < std::fabs(b); });
    float best_scale = 0, best_gain = 0;
    for (const Lanes end : ends) {
        const Lanes per_step = end * inverse(all(extreme));
        Lanes ll{}, lx{};  // the sums of the levels' squares, and of their products with x
        for (int i = 0; i < 32; ++i) {
            const Lanes level = nearest(x[i] * per_step);
            ll += level * level;
            lx += level * x[i];
        }
        const Lanes scale = lx * inverse(ll), gain = scale * lx;  // by which the squared error falls
        for (int lane = 0; lane < kLanes; ++lane)
            if (gain[lane] > best_gain) {
                best_gain = gain[lane];
                best_scale = scale[lane];
            }
    }
    Fit fit{unit_for(best_scale, 1), {}};
    const Lanes per_step = inverse(all(half_to_float(fit.d)));
    for (int i = 0; i < 32; i += kLanes) {
        const Lanes level = nearest(Lanes{x[i], x[i + 1], x[i + 2], x[i + 3]} * per_step);
        for (int lane = 0; lane < kLanes; ++lane) fit.levels[i + lane] = level[lane];
    }
    return fit;
}

Lanes nearest_iq4_value(Lanes x) {
    Lanes value = all(kIq4Values[0]);
    for (int i = 1; i < 16; ++i) value = x > (kIq4Values[i - 1] + kIq4Values[i]) / 2.f ? all(kIq4Values[i]) : value;
    return value;
}

}  // namespace

void quantize_iq4_nl(const float* weights, uint8_t* out) {
    const Lanes ends[] = {{-137, -129, -121, -113}, {122, 114, 107, 100}};
    const Fit fit = fit_scale(weights, ends, nearest_iq4_value);
    BlockNibbles<Half> block{fit.d, {}};
    for (int i = 0; i < 32; ++i)
        block.q[i % 16] |= (std::find(kIq4Values, kIq4Values + 16, fit.levels[i]) - kIq4Values) << (i / 16 * 4);
    std::memcpy(out, &block, sizeof block);
}

void quantize_q5_0(const float* weights, uint8_t* out) {
    const Lanes ends[] = {{-16.6f, -16.3f, -16, -15.7f}, {-15.4f, -15.1f, -14.7f, -14.3f}};
    const Fit fit = fit_scale(weights, ends, [](Lanes x) { return round_within(x, -16, 15); });
    BlockQ5_0 block{fit.d, {}, {}};
    for (int i = 0; i < 32; ++i) {
        const int level = fit.levels[i] + 16;
        block.q[i % 16] |= (level & 15) << (i / 16 * 4);
        block.high[i / 8] |= (level >> 4) << i % 8;
    }
    std::memcpy(out, &block, sizeof block);
}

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

}  // namespace hm
