// Portable conversions of 16-bit floats. Not for ISA files: the linker might keep their copy of an inline function.
#pragma once

#include <cmath>
#include <cstring>

#include "formats/blocks.h"

namespace hm {

constexpr float kHalfMax = 65504;

template <class To, class From>
To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float bfloat_to_float(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

// To nearest even.
inline uint16_t float_to_bfloat(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float half_to_float(Half half) {
    const uint32_t sign = (half & 0x8000u) << 16, rest = (half & 0x7fffu) << 13;
    if ((half & 0x7c00) == 0x7c00) return bit_cast<float>(sign | 0x7f800000 | rest);
    return bit_cast<float>(sign | rest) * 0x1p112f;  // moves the exponent's bias, and gets subnormals right too
}

// Rounds to nearest even, and saturates where IEEE would give infinity.
inline Half float_to_half(float value) {
    const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
    if (std::isnan(value)) return sign | 0x7e00;
    const float size = std::fmin(std::fabs(value), kHalfMax);
    if (size < 0x1p-14f) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
    const uint32_t bits = bit_cast<uint32_t>(size) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace hm
