// What the quantizers share. They use only instructions that every x86-64 and Arm CPU has, so all machines write the
// same bytes.
#pragma once

#include <algorithm>

#include "formats/half.h"

namespace hm::rounding {

constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(4 * kLanes)));

inline Lanes all(float value) { return Lanes{} + value; }
inline Lanes min(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes max(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes inverse(Lanes x) { return x * x > 1e-36f ? 1 / x : all(0); }

inline Lanes round_within(Lanes x, float low, float high) {
    constexpr float kShift = 0x1.8p23f;  // adding it pushes the fraction out of the mantissa
    return (min(max(x, all(low)), all(high)) + kShift) - kShift;
}

// The unit in which `largest` counts `count`, rounded away from zero so that tiny blocks keep a nonzero one.
inline Half unit_for(float largest, float count) {
    const Half unit = float_to_half(largest / count);
    const float size = std::fabs(half_to_float(unit));
    return size < std::fabs(largest / count) && size < kHalfMax ? unit + 1 : unit;
}

}  // namespace hm::rounding
