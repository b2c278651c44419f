// Two ways to look up a block's codewords. Each takes the block apart in L1, and then reads like a layout of 256.
#pragma once

#include "isa/simd/layouts_codebooks.h"

namespace hm {
namespace {

template <class Layout>
constexpr int kEntries = sizeof(Layout::kCodebook.planes[0]);

// Sixteen bytes for look_up.
template <class Entry>
HM_INLINE Ints table_of(const Entry& entry) {
    Bytes table;
    HM_UNROLL
    for (size_t i = 0; i < sizeof table; ++i) table[i] = entry(i % 16);
    return Ints(table);
}

// A plain load for each codeword. On Zen 3 that beats a tree of 16-byte shuffles, and the gather instruction takes
// twice as long. On Intel's older cores a fix in the microcode has made that slower still.
template <class Layout>
struct alignas(64) LoadedCodewords {
    static constexpr int kSpanSteps = 8, kStepsPerSum = Layout::kStepsPerSum, kCodewords = Layout::kCodewords;
    static constexpr bool kHasByteIndices = kEntries<Layout> == 256, kIsTransposed = false;

    Ints signs[8][kParts];
    // A 32-bit index for each codeword and row. Byte indices stay four to a word: one codeword's, of four rows.
    uint32_t indices[8][kHasByteIndices ? kCodewords / 4 : kCodewords][kTileRows];

    HM_INLINE void read(const uint8_t* block) {
        const Ints transposing = 0x0c080400 + (lane_numbers() & 3) * 0x01010101;
        HM_LOOP
        for (int group = 0; group < 8; ++group) {
            HM_UNROLL
            for (int part = 0; part < kParts; ++part) {
                signs[group][part] = Layout::signs(block, group, part);
                HM_UNROLL
                for (int quad = 0; quad < kCodewords / 4; ++quad) {
                    const Ints low = Layout::indices(block, group, quad, part);
                    const Ints high = Layout::high(block, group, quad, part);
                    if (kHasByteIndices) store(indices[group][quad] + part * kLanes, look_up(low, transposing));
                    HM_UNROLL
                    for (int i = 0; i < (kHasByteIndices ? 0 : 4); ++i)
                        store(indices[group][4 * quad + i] + part * kLanes, field(low, 8 * i, 8) | field(high, 8 * i, 8)
                                                                                                       << 8);
                }
            }
        }
    }

    HM_INLINE size_t index(int group, int i, int row) const {
        if (!kHasByteIndices) return indices[group][i][row];
        return indices[group][i / 4][row / 4 * 4 + i % 4] >> (row % 4 * 8) & 255;
    }

    static HM_INLINE Ints weights(const uint8_t* bytes, int group, int step, int part) {
        const auto& staged = *reinterpret_cast<const LoadedCodewords*>(bytes);
        Words codewords{};
        HM_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
            codewords[lane] = Layout::kCodebook.words[staged.index(group, step * kCodewords / 8, part * kLanes + lane)];
        const Ints levels = table_of([](int number) HM_LAMBDA { return Layout::value(number, false); });
        const Bytes values =
            Bytes(kCodewords == 8 ? Ints(codewords) : look_up(levels, nibbles(Ints(codewords), step % 2)));
        const Bytes masks = Bytes(bits_as_masks(staged.signs[group][part], step));
        constexpr int8_t kCentre = Layout::kCentre;
        return Ints(Layout::kHasSigns ? (values ^ masks) + (kCentre - masks) : values + kCentre + masks + masks);
    }
};

#ifdef HM_TABLE_BYTES
// Byte permutes, each of which looks up a whole vector of indices. Every weight becomes a nibble: its sign above its
// level's number. A byte belongs to four weights in a row, so a step has every fourth weight of 16, and the activations
// must be transposed alike.
template <class Layout>
struct alignas(64) PermutedCodewords {
    static constexpr int kSpanSteps = 8, kStepsPerSum = Layout::kStepsPerSum;
    static constexpr bool kIsTransposed = true;

    Ints planes[16][2][kParts];  // for each 16 weights. Plane p has steps p and p + 2.

    // From `Count` entries of a table. `low` and `high` are the indices' two bytes.
    template <int Count>
    static HM_INLINE Bytes entries(const uint8_t* table, Bytes low, Bytes high) {
        if constexpr (Count == HM_TABLE_BYTES) {
            return look_up_wide(table, low);
        } else {
            constexpr int kHalf = Count / 2;
            const Bytes bit = kHalf < 256 ? low & static_cast<int8_t>(kHalf) : high & static_cast<int8_t>(kHalf >> 8);
            return bit != 0 ? entries<kHalf>(table + kHalf, low, high) : entries<kHalf>(table, low, high);
        }
    }

    // Of each lane's bytes a0, b0, a1, b1, a2, b2, a3, b3: the first or the second half.
    static HM_INLINE Ints interleaved(Ints a, Ints b, int half) {
        constexpr int kSecond = sizeof(Bytes);
        const Words pattern = Words{} + (kSecond << 8 | 1 << 16 | (kSecond + 1u) << 24);
        const Words places = pattern + Words(lane_numbers() * 4 + 2 * half) * 0x01010101;
        return Ints(__builtin_shuffle(Bytes(a), Bytes(b), Bytes(places)));
    }

    HM_INLINE void read(const uint8_t* block) {
        HM_LOOP
        for (int group = 0; group < 8; ++group) {
            HM_UNROLL
            for (int part = 0; part < kParts; ++part) {
                const auto looked_up = [&](int quad, int plane) HM_LAMBDA {
                    return Ints(entries<kEntries<Layout>>(Layout::kCodebook.planes[plane],
                                                          Bytes(Layout::indices(block, group, quad, part)),
                                                          Bytes(Layout::high(block, group, quad, part))));
                };
                Ints numbers[2][2];  // by half of the group, and by plane
                if constexpr (Layout::kCodewords == 8) {
                    HM_UNROLL
                    for (int i = 0; i < 4; ++i) numbers[i / 2][i % 2] = looked_up(i / 2, i % 2);
                } else {
                    const Ints early = looked_up(0, 0), late = looked_up(0, 1);
                    HM_UNROLL
                    for (int i = 0; i < 4; ++i)
                        numbers[i / 2][i % 2] =
                            mask_bytes(shifted_down(interleaved(early, late, i / 2), i % 2 * 2), 0x33);
                }
                const Ints signs = Layout::signs(block, group, part);
                HM_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const int half = i / 2, plane = i % 2;
                    const Ints placing = table_of(
                        [&](int four) HM_LAMBDA { return (four >> plane & 1) << 3 | (four >> plane & 4) << 5; });
                    const Ints own_signs = interleaved(nibbles(signs, false), nibbles(signs, true), half);
                    planes[2 * group + half][plane][part] = numbers[half][plane] | look_up(placing, own_signs);
                }
            }
        }
    }

    static HM_INLINE Ints weights(const uint8_t* bytes, int group, int step, int part) {
        const auto& staged = *reinterpret_cast<const PermutedCodewords*>(bytes);
        const Ints values =
            table_of([](int nibble) HM_LAMBDA { return Layout::value(nibble % 8, nibble / 8) + Layout::kCentre; });
        return look_up(values, nibbles(staged.planes[2 * group + step / 4][step % 2][part], step / 2 % 2));
    }
};

// A permute takes about as long as the loads for a quarter of its indices. NEON has only 16 of those to a vector.
template <class Layout, bool Permutes = kEntries<Layout> / HM_TABLE_BYTES <= kLanes>
struct Staging {
    using Type = PermutedCodewords<Layout>;
};
#else
template <class Layout, bool Permutes = false>
struct Staging;
#endif

template <class Layout>
struct Staging<Layout, false> {
    using Type = LoadedCodewords<Layout>;
};

template <class Layout>
using StagedCodewords = typename Staging<Layout>::Type;

}  // namespace
}  // namespace hm
