// What the codebook types mean, in plain C++.
#pragma once

#include "formats/codebooks.h"
#include "formats/unpack.h"

namespace hm {

// So many bits, from bit `first` of little-endian bytes.
inline int bit_field(const void* bytes, int first, int bits) {
    const auto* at = static_cast<const uint8_t*>(bytes) + first / 8;
    const int spilled = first % 8 + bits > 8 ? at[1] << 8 : 0;
    return (at[0] | spilled) >> first % 8 & ((1 << bits) - 1);
}

inline int with_eighth_sign(int seven) { return seven | __builtin_parity(seven) << 7; }
inline int level_number(uint32_t codeword, int i) { return codeword >> (i % 4 * 8 + i / 4 * 4) & 15; }

// Sets run number `run` of eight weights to their group's scale times level(i).
template <class Block, class Level>
void set_8(UnpackedBlock& out, int run, Half d, int scale, Level level) {
    out.scale[run / 2] = half_to_float(d) / Block::kDivisor * (2 * scale + 1);
    out.min[run / 2] = 0;
    for (int i = 0; i < 8; ++i) out.q[8 * run + i] = level(i);
}

inline int with_sign(int magnitude, int signs, int i) { return signs >> i & 1 ? -magnitude : magnitude; }

template <class Block>
void set_iq2(UnpackedBlock& out, int run, const Block& b, int scale, uint32_t codeword, int signs) {
    set_8<Block>(out, run, b.d, scale,
                 [&](int i) { return with_sign(kIq2Levels[level_number(codeword, i)], signs, i); });
}

template <class Block>
void set_iq3(UnpackedBlock& out, int run, const Block& b, int scale, uint32_t first, uint32_t second, int signs) {
    const uint64_t magnitudes = first | uint64_t{second} << 32;
    set_8<Block>(out, run, b.d, scale, [&](int i) { return with_sign(magnitudes >> 8 * i & 255, signs, i); });
}

template <class Block>
void set_iq1(UnpackedBlock& out, int run, Half d, int scale, int index, bool shifts_down) {
    const uint32_t codeword = codebooks.iq1.words[index];
    set_8<Block>(out, run, d, scale,
                 [&](int i) { return 8 * kIq1Levels[level_number(codeword, i)] + (shifts_down ? -1 : 1); });
}

inline void unpack_iq2_xxs(const BlockIQ2_XXS& b, UnpackedBlock& out) {
    for (int run = 0; run < 32; ++run) {
        const auto& group = b.groups[run / 4];
        const int signs = with_eighth_sign(bit_field(group.signs, run % 4 * 7, 7));
        set_iq2(out, run, b, group.signs[3] >> 4, codebooks.iq2_xxs.words[group.indices[run % 4]], signs);
    }
}

inline void unpack_iq2_xs(const BlockIQ2_XS& b, UnpackedBlock& out) {
    for (int run = 0; run < 32; ++run) {
        const int code = b.codes[run], scale = bit_field(b.scales, run / 2 * 4, 4);
        set_iq2(out, run, b, scale, codebooks.iq2_xs.words[code & 511], with_eighth_sign(code >> 9));
    }
}

inline void unpack_iq2_s(const BlockIQ2_S& b, UnpackedBlock& out) {
    for (int run = 0; run < 32; ++run) {
        const int index = b.indices[run] | bit_field(b.high, 2 * run, 2) << 8;
        set_iq2(out, run, b, bit_field(b.scales, run / 2 * 4, 4), codebooks.iq2_s.words[index], b.signs[run]);
    }
}

inline void unpack_iq3_xxs(const BlockIQ3_XXS& b, UnpackedBlock& out) {
    const auto codeword = [&](int i) { return codebooks.iq3_xxs.words[b.indices[i]]; };
    for (int run = 0; run < 32; ++run) {
        const int signs = with_eighth_sign(bit_field(b.signs[run / 4], run % 4 * 7, 7));
        set_iq3(out, run, b, b.signs[run / 4][3] >> 4, codeword(2 * run), codeword(2 * run + 1), signs);
    }
}

inline void unpack_iq3_s(const BlockIQ3_S& b, UnpackedBlock& out) {
    const auto codeword = [&](int i) { return codebooks.iq3_s.words[b.indices[i] | bit_field(b.high, i, 1) << 8]; };
    for (int run = 0; run < 32; ++run)
        set_iq3(out, run, b, bit_field(b.scales, run / 4 * 4, 4), codeword(2 * run), codeword(2 * run + 1),
                b.signs[run]);
}

inline void unpack_iq1_s(const BlockIQ1_S& b, UnpackedBlock& out) {
    for (int run = 0; run < 32; ++run) {
        const int high = b.high[run / 4], index = b.indices[run] | (high >> run % 4 * 3 & 7) << 8;
        set_iq1<BlockIQ1_S>(out, run, b.d, high >> 12 & 7, index, high >> 15);
    }
}

inline void unpack_iq1_m(const BlockIQ1_M& b, UnpackedBlock& out) {
    Half d = 0;
    for (int i = 0; i < 4; ++i) d |= b.scales[i] >> 12 << 4 * i;
    for (int run = 0; run < 32; ++run) {
        const int high = bit_field(b.high, 4 * run, 4), scale = b.scales[run / 8] >> run / 2 % 4 * 3 & 7;
        set_iq1<BlockIQ1_M>(out, run, d, scale, b.indices[run] | (high & 7) << 8, high >> 3);
    }
}

}  // namespace hm
