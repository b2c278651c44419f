// How to read a tiled run of 16 rows x 32 weights under one float scale. A layout gives:
//   start(run), kRunBytes      where the run's weights lie in the tile
//   weights(data, step, part)  four a lane, of kBits bits, with kCentre added
//   scale(tile, run, part), and if kHasMin, min(...)
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

// Numbers first, then any fifth bits, then the nibbles.
template <Type kScale, int Bits, bool HasMin>
struct Nibbles {
    static constexpr bool kHasMin = HasMin;
    static constexpr int kBits = Bits, kCentre = 1 << (Bits - 1), kRunBytes = Bits * kStepBytes;
    static constexpr size_t kNumberBytes = kTileRows * (HasMin || kScale == Type::F32 ? 4 : 2);

    static HM_INLINE size_t start(size_t run) { return run * (kNumberBytes + kRunBytes) + kNumberBytes; }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return load_numbers<kScale>(tile + start(run) - kNumberBytes, part);
    }
    static HM_INLINE Floats min(const uint8_t* tile, size_t run, int part) {
        return load_numbers<Type::F16>(tile + start(run) - kNumberBytes / 2, part);
    }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        const Ints low = nibbles(load_step(data, Bits - 4 + step % 4, part), step / 4);
        if (Bits == 4) return low;
        // Copy the byte that holds these four weights' bits across its lane, and let each weight test its own.
        const Ints bits = look_up(load_step(data, 0, part), (lane_numbers() & 3) * 0x04040404 | each_byte(step / 2));
        const Ints own = Ints(Words{} + (0x08040201u << (step % 2 * 4)));
        return low | mask_bytes(Ints(Bytes(bits & own) == Bytes(own)), 16);
    }
};

// Where `mac` takes only unsigned weights, signed ones get 128 added.
struct SignedBytes {
    static constexpr bool kHasMin = false;
    static constexpr int kBits = 8, kCentre = kSignedWeights ? 0 : 128, kRunBytes = 8 * kStepBytes;

    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return load_step(data, step, part) ^ each_byte(kCentre);
    }
};

struct Q8_0 : SignedBytes {
    static HM_INLINE size_t start(size_t run) { return run * kTileRows * sizeof(BlockQ8_0) + kTileRows * sizeof(Half); }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return load_numbers<Type::F16>(tile + start(run) - kTileRows * sizeof(Half), part);
    }
};

struct IQ4_NL : Nibbles<Type::F16, 4, false> {
    static constexpr int kBits = 8, kCentre = SignedBytes::kCentre;

    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        Bytes table;
        HM_UNROLL
        for (size_t i = 0; i < sizeof table; ++i) table[i] = kIq4Values[i % 16] ^ kCentre;
        return look_up(Ints(table), Nibbles::weights(data, step, part));
    }
};

// Eight runs share a block's header.
struct IQ4_XS : IQ4_NL {
    static constexpr size_t kBlockBytes = kTileRows * sizeof(BlockIQ4_XS);

    static HM_INLINE size_t start(size_t run) {
        return run / 8 * kBlockBytes + kTileRows * offsetof(BlockIQ4_XS, q) + run % 8 * kRunBytes;
    }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        const uint8_t* block = tile + run / 8 * kBlockBytes;
        const Ints high = shifted_down(widen_shorts(block + 32 + sizeof(Ints) / 2 * part), 2 * (run % 8));
        const Ints low = shifted_down(load_step(block, 1, part), 4 * (run % 8));
        return load_numbers<Type::F16>(block, part) * (to_floats((low & 15) | (high & 3) << 4) - 32);
    }
};

}  // namespace
}  // namespace hm
