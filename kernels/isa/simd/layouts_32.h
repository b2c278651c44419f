// How to read a tiled run of 16 rows x 32 weights under one float scale. A layout gives:
//   start(run), kRunBytes      where the run's weights lie in the tile
//   weights(data, step, part)  four a lane, of kBits bits, with `centre` added
//   scale(tile, run, part), and centre(...) or, if kHasMin, min(...)
#pragma once

#include "isa/simd/common.h"

namespace hm {
namespace {

// Smaller weights keep their own centre only where sums are narrow. Elsewhere, one centre for all lets a sum start with
// it taken off.
constexpr int centre_for(int own) { return kNarrowSums ? own : kByteCentre; }

// What most layouts have.
template <int Bits, int Centre, int RunLines>
struct Run {
    static constexpr bool kHasMin = false, kHasHeader = false, kHasFixedCentre = true;
    static constexpr int kWeights = 32, kBits = Bits, kCentre = Centre, kRunBytes = RunLines * kStepBytes;

    static HM_INLINE Floats centre(const uint8_t*, size_t, int) { return all(kCentre); }
};

HM_INLINE Ints nibble_step(const uint8_t* data, int step, int part) {
    return nibbles(load_step(data, step % 4, part), step / 4);
}

// Numbers first, then any fifth bits, then the nibbles.
template <Type kScale, int Bits, bool HasMin>
struct Nibbles : Run<Bits, HasMin ? 0 : centre_for(1 << (Bits - 1)), Bits> {
    static constexpr int8_t kAdded = HasMin ? 0 : Nibbles::kCentre - (1 << (Bits - 1));
    static constexpr bool kHasMin = HasMin;
    static constexpr size_t kNumberBytes = kTileRows * (HasMin || kScale == Type::F32 ? 4 : 2);

    static HM_INLINE size_t start(size_t run) { return run * (kNumberBytes + Bits * kStepBytes) + kNumberBytes; }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return load_numbers<kScale>(tile + start(run) - kNumberBytes, part);
    }
    static HM_INLINE Floats min(const uint8_t* tile, size_t run, int part) {
        return load_numbers<Type::F16>(tile + start(run) - kNumberBytes / 2, part);
    }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        const Ints low = nibble_step(data + (Bits - 4) * kStepBytes, step, part);
        const Ints whole = Bits == 4 ? low : low | mask_bytes(bits_as_masks(load_step(data, 0, part), step), 16);
        return Ints(VectorOf<uint8_t>::Type(whole) + static_cast<uint8_t>(kAdded));
    }
};

struct SignedBytes : Run<8, kByteCentre, 8> {
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return load_step(data, step, part) ^ each_byte(kCentre);
    }
};

// Dynamic W8A8. One scale for a whole token would lose ten times as much to outliers as one for each run does.
struct I8 : SignedBytes {
    static constexpr bool kHasHeader = true;

    static HM_INLINE size_t start(size_t run) { return sizeof(TileHeader) + run * kRunBytes; }
    static HM_INLINE Floats scale(const uint8_t*, size_t, int) { return all(1); }
};

struct Q8_0 : SignedBytes {
    static HM_INLINE size_t start(size_t run) { return run * kTileRows * sizeof(BlockQ8_0) + kTileRows * sizeof(Half); }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return load_numbers<Type::F16>(tile + start(run) - kTileRows * sizeof(Half), part);
    }
};

struct IQ4_NL : Run<8, kByteCentre, 4> {
    using Like = Nibbles<Type::F16, 4, false>;

    static HM_INLINE size_t start(size_t run) { return Like::start(run); }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) { return Like::scale(tile, run, part); }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return look_up(as_table(kIq4Values, kCentre), nibble_step(data, step, part));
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

template <int Bits, int Weights>
struct ZeroPoint : Run<Bits, Bits == 8 ? kByteCentre : 0, Bits> {
    static constexpr bool kHasFixedCentre = false;
    static constexpr size_t kRuns = Weights / 32, kBlockBytes = kTileRows * sizeof(BlockZeroPoint<Bits, Weights>);

    static HM_INLINE size_t start(size_t run) {
        return run / kRuns * kBlockBytes + (1 + run % kRuns * Bits) * kStepBytes;
    }
    static HM_INLINE Ints header(const uint8_t* tile, size_t run, int part) {
        return load_step(tile + run / kRuns * kBlockBytes, 0, part);
    }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return Floats(header(tile, run, part) & ~255);
    }
    static HM_INLINE Floats centre(const uint8_t* tile, size_t run, int part) {
        return to_floats((Ints(Words(header(tile, run, part)) << 24) >> 24) + ZeroPoint::kCentre);
    }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return Bits == 8 ? SignedBytes::weights(data, step, part) : nibble_step(data, step, part);
    }
};

struct MXFP4 : Run<5, centre_for(12), 4> {
    static HM_INLINE size_t start(size_t run) { return run * kTileRows * sizeof(BlockMXFP4) + kTileRows; }
    // The two subnormal scales count as 0. Blocks of zeros have them, and would be slow to multiply.
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        const Ints exponent = widen_bytes(tile + start(run) - kTileRows + kLanes * part) - 1;
        return Floats((exponent > 0 ? exponent : Ints{}) << 23);
    }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return look_up(as_table(kFp4Values, kCentre), nibble_step(data, step, part));
    }
};

// Its runs are of 16 weights, four to a block.
struct NVFP4 : Run<5, centre_for(12), 2> {
    static constexpr bool kHasHeader = true;
    static constexpr int kWeights = 16;

    static HM_INLINE size_t block(size_t run) { return sizeof(TileHeader) + run / 4 * kTileRows * sizeof(BlockNVFP4); }
    static HM_INLINE size_t start(size_t run) { return block(run) + kStepBytes + run % 4 * kRunBytes; }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        const Ints bits = shifted_down(load_step(tile + block(run), 0, part), 8 * (run % 4)) & 255, size = bits & 127;
        const Floats normal = Floats((size << 20) + (119 << 23));
        return Floats(Ints(size < 8 ? to_floats(size) * 0x1p-10f : normal) & (bits != 127));
    }
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        return look_up(as_table(kFp4Values, kCentre), nibbles(load_step(data, step % 2, part), step / 2));
    }
};

// Two runs share a scale.
struct Q2_0 : Run<2, 1, 2> {
    static constexpr size_t kBlockBytes = kTileRows * sizeof(BlockQ2_0);

    static HM_INLINE size_t start(size_t run) {
        return run / 2 * kBlockBytes + kTileRows * sizeof(Half) + run % 2 * kRunBytes;
    }
    static HM_INLINE Floats scale(const uint8_t* tile, size_t run, int part) {
        return load_numbers<Type::F16>(tile + run / 2 * kBlockBytes, part);
    }
    // Exchanges the bits under `mask` with those `distance` above them.
    static HM_INLINE Words exchanged(Words x, uint32_t mask, int distance) {
        const Words differences = (x ^ x >> distance) & mask;
        return x ^ differences ^ differences << distance;
    }
    // A byte holds one step's four weights, so a lane is first transposed as 4 x 4 bit pairs.
    static HM_INLINE Ints weights(const uint8_t* data, int step, int part) {
        const Words pairs = exchanged(exchanged(Words(load_step(data, step / 4, part)), 0x00cc00cc, 6), 0xf0f0, 12);
        return move_bits(Ints(pairs), step % 4 * 2, 0, 2);
    }
};

}  // namespace
}  // namespace hm
