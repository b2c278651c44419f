// What each block type means, in plain C++. The scalar kernels and row look-ups are built on these.
#pragma once

#include <algorithm>

#include "formats/format.h"
#include "formats/half.h"

namespace hm {

inline void unpack_f32(const float& value, UnpackedBlock& out) { out.scale[0] = value, out.min[0] = 0, out.q[0] = 1; }
inline void unpack_f16(const Half& bits, UnpackedBlock& out) { unpack_f32(half_to_float(bits), out); }
inline void unpack_bf16(const uint16_t& bits, UnpackedBlock& out) { unpack_f32(bfloat_to_float(bits), out); }

// Sets run number `run` of 32 weights to scale * level(i) - min.
template <class Level>
void set_32(UnpackedBlock& out, int run, float scale, float min, Level level) {
    std::fill_n(out.scale + 2 * run, 2, scale);
    std::fill_n(out.min + 2 * run, 2, min);
    for (int i = 0; i < 32; ++i) out.q[32 * run + i] = level(i);
}

inline int nibble(const uint8_t (&q)[16], int i) { return q[i % 16] >> (i / 16 * 4) & 15; }
inline int five_bits(const uint8_t (&q)[16], const uint8_t (&high)[4], int i) {
    return nibble(q, i) | (high[i / 8] >> i % 8 & 1) << 4;
}
inline void set_centred(UnpackedBlock& out, int run, float scale, const uint8_t (&q)[16]) {
    set_32(out, run, scale, 0, [&](int i) { return nibble(q, i) - 8; });
}

inline void unpack_i8(const int8_t (&q)[32], UnpackedBlock& out) {
    set_32(out, 0, 1, 0, [&](int i) { return q[i]; });
}
inline void unpack_q8_0(const BlockQ8_0& b, UnpackedBlock& out) {
    set_32(out, 0, half_to_float(b.d), 0, [&](int i) { return b.q[i]; });
}
inline void unpack_q4_0(const BlockNibbles<Half>& b, UnpackedBlock& out) {
    set_centred(out, 0, half_to_float(b.d), b.q);
}
inline void unpack_i4_32(const BlockNibbles<float>& b, UnpackedBlock& out) { set_centred(out, 0, b.d, b.q); }
inline void unpack_i4_32_bf16(const BlockNibbles<uint16_t>& b, UnpackedBlock& out) {
    set_centred(out, 0, bfloat_to_float(b.d), b.q);
}
inline void unpack_i4_256(const BlockI4_256& b, UnpackedBlock& out) {
    for (int run = 0; run < 8; ++run) set_centred(out, run, b.d, b.q[run]);
}
inline void unpack_q4_1(const BlockQ4_1& b, UnpackedBlock& out) {
    set_32(out, 0, half_to_float(b.d), -half_to_float(b.m), [&](int i) { return nibble(b.q, i); });
}
inline void unpack_q5_0(const BlockQ5_0& b, UnpackedBlock& out) {
    set_32(out, 0, half_to_float(b.d), 0, [&](int i) { return five_bits(b.q, b.high, i) - 16; });
}
inline void unpack_q5_1(const BlockQ5_1& b, UnpackedBlock& out) {
    set_32(out, 0, half_to_float(b.d), -half_to_float(b.m), [&](int i) { return five_bits(b.q, b.high, i); });
}
inline void unpack_iq4_nl(const BlockNibbles<Half>& b, UnpackedBlock& out) {
    set_32(out, 0, half_to_float(b.d), 0, [&](int i) { return kIq4Values[nibble(b.q, i)]; });
}
inline void unpack_iq4_xs(const BlockIQ4_XS& b, UnpackedBlock& out) {
    for (int run = 0; run < 8; ++run) {
        const int scale = (b.low[run / 2] >> (run % 2 * 4) & 15) | (b.high >> (2 * run) & 3) << 4;
        set_32(out, run, half_to_float(b.d) * (scale - 32), 0, [&](int i) { return kIq4Values[nibble(b.q[run], i)]; });
    }
}

template <int Bits, int Weights>
void unpack_zero_point(const BlockZeroPoint<Bits, Weights>& b, UnpackedBlock& out) {
    const float d = bit_cast<float>(b.header & ~255u), min = d * static_cast<int8_t>(b.header);
    for (int run = 0; run < Weights / 32; ++run)
        set_32(out, run, d, min, [&](int i) {
            if constexpr (Bits == 4) return nibble(b.q[run], i);
            return int{static_cast<int8_t>(b.q[run][i])};
        });
}

inline void unpack_mxfp4(const BlockMXFP4& b, UnpackedBlock& out) {
    const uint32_t scale = b.exponent < 2 ? 0x200000u << b.exponent : (b.exponent - 1u) << 23;  // subnormal below 2
    set_32(out, 0, bit_cast<float>(scale), 0, [&](int i) { return kFp4Values[nibble(b.q, i)]; });
}

inline void unpack_nvfp4(const BlockNVFP4& b, UnpackedBlock& out) {
    for (int g = 0; g < 4; ++g) {
        // As a float16, these bits are 1 / 256 of their value. 127 is E4M3's NaN, which llama.cpp reads as 0.
        out.scale[g] = b.scales[g] == 127 ? 0 : half_to_float((b.scales[g] & 127) << 7) * 128;
        out.min[g] = 0;
        for (int i = 0; i < 16; ++i) out.q[16 * g + i] = kFp4Values[b.q[g][i % 8] >> (i / 8 * 4) & 15];
    }
}

inline void unpack_q2_0(const BlockQ2_0& b, UnpackedBlock& out) {
    for (int run = 0; run < 2; ++run)
        set_32(out, run, half_to_float(b.d), 0, [&](int i) { return (b.q[8 * run + i / 4] >> (i % 4 * 2) & 3) - 1; });
}

inline int two_bits(const uint8_t (&q)[64], int i) { return q[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3; }

inline void unpack_q2_k(const BlockQ2_K& b, UnpackedBlock& out) {
    for (int g = 0; g < 16; ++g) {
        out.scale[g] = half_to_float(b.d) * (b.scales[g] & 15);
        out.min[g] = half_to_float(b.dmin) * (b.scales[g] >> 4);
    }
    for (int i = 0; i < 256; ++i) out.q[i] = two_bits(b.q, i);
}

inline void unpack_q3_k(const BlockQ3_K& b, UnpackedBlock& out) {
    for (int g = 0; g < 16; ++g) {
        const int scale = (b.scales[g % 8] >> (g / 8 * 4) & 15) | (b.scales[8 + g % 4] >> (g / 4 * 2) & 3) << 4;
        out.scale[g] = half_to_float(b.d) * (scale - 32), out.min[g] = 0;
    }
    for (int i = 0; i < 256; ++i) out.q[i] = (two_bits(b.q, i) | (b.high[i % 32] >> i / 32 & 1) << 2) - 4;
}

template <class Block, class FifthBit>
void unpack_with_mins(const Block& b, UnpackedBlock& out, FifthBit fifth_bit) {
    for (int g = 0; g < 8; ++g) {
        const int scale = g < 4 ? b.scales[g] & 63 : (b.scales[g + 4] & 15) | (b.scales[g - 4] >> 6) << 4;
        const int min = g < 4 ? b.scales[g + 4] & 63 : (b.scales[g + 4] >> 4) | (b.scales[g] >> 6) << 4;
        set_32(out, g, half_to_float(b.d) * scale, half_to_float(b.dmin) * min,
               [&](int i) { return (b.q[g / 2 * 32 + i] >> (g % 2 * 4) & 15) | fifth_bit(g, i) << 4; });
    }
}

inline void unpack_q4_k(const BlockQ4_K& b, UnpackedBlock& out) {
    unpack_with_mins(b, out, [](int, int) { return 0; });
}
inline void unpack_q5_k(const BlockQ5_K& b, UnpackedBlock& out) {
    unpack_with_mins(b, out, [&](int g, int i) { return b.high[i] >> g & 1; });
}

inline void unpack_q6_k(const BlockQ6_K& b, UnpackedBlock& out) {
    for (int g = 0; g < 16; ++g) out.scale[g] = half_to_float(b.d) * b.scales[g], out.min[g] = 0;
    for (int i = 0; i < 256; ++i) {
        const int run = i / 32 % 4, low = b.low[i / 128 * 64 + run % 2 * 32 + i % 32] >> (run / 2 * 4) & 15;
        out.q[i] = (low | two_bits(b.high, i) << 4) - 32;
    }
}

}  // namespace hm
