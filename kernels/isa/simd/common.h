// What the matmul kernels share.
#pragma once

#include "isa/simd/types.h"

namespace hm {
namespace {

// Where `mac` takes only unsigned weights, signed ones get 128 added.
constexpr int kByteCentre = kSignedWeights ? 0 : 128;
constexpr int kQuadCentre = kNarrowSums ? 0 : kByteCentre;  // as `add_quads` wants its bytes

HM_INLINE Ints load_step(const uint8_t* data, int step, int part) {
    return load(data + kStepBytes * step + sizeof(Ints) * part);
}

// Into L2, which has several times as many misses in flight as L1.
HM_INLINE void prefetch(const uint8_t* at) { __builtin_prefetch(at, 0, 2); }

// Cores that have only AVX2 drop prefetches that come in a burst, so there they are spread through the arithmetic.
constexpr bool kSpreadsPrefetches = kNarrowSums;

// A rolled loop, so that the core's own stride prefetcher learns it and runs ahead: up to a fifth faster on Zen 4 than
// the same prefetches spread through the arithmetic.
HM_INLINE void prefetch(const uint8_t* start, int bytes) {
    HM_LOOP
    for (int at = 0; at < bytes; at += kStepBytes) prefetch(start + at);
}

HM_INLINE Ints each_byte(int value) { return Ints(Words{} + (value & 255) * 0x01010101u); }
HM_INLINE Ints mask_bytes(Ints x, int mask) { return x & each_byte(mask); }
HM_INLINE Ints shifted_down(Ints x, int bits) { return Ints(Words(x) >> bits); }
HM_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The low or the high nibble of each byte.
HM_INLINE Ints nibbles(Ints x, bool high) {
    if (kParts == 4 && high) return Ints(VectorOf<uint8_t>::Type(x) >> 4);  // NEON can shift bytes, and needs no mask
    return mask_bytes(shifted_down(x, 4 * high), 15);
}

// Moves bit `from` of each byte to bit `to`, and keeps `count` bits from there up.
HM_INLINE Ints move_bits(Ints x, int from, int to, int count) {
    const Ints moved = from < to ? Ints(Words(x) << (to - from)) : shifted_down(x, from - to);
    return mask_bytes(moved, ((1 << count) - 1) << to);
}

HM_INLINE Ints lane_numbers() {
    constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kNumbers);
}

// Sixteen values, each with `centre` added, for look_up.
HM_INLINE Ints as_table(const int8_t (&values)[16], int centre) {
    Bytes table;
    HM_UNROLL
    for (size_t i = 0; i < sizeof table; ++i) table[i] = values[i % 16] + centre;
    return Ints(table);
}

// Nibble number `nibble` of each lane, with each of its four bits as a byte of all ones or all zeros.
HM_INLINE Ints bits_as_masks(Ints bits, int nibble) {
    // Copy the byte that holds the nibble across its lane, and let each copy test its own bit.
    const Ints copies = look_up(bits, (lane_numbers() & 3) * 0x04040404 | each_byte(nibble / 2));
    const Ints own = Ints(Words{} + (0x08040201u << (nibble % 2 * 4)));
    return Ints(Bytes(copies & own) == Bytes(own));
}

// Combines all lanes, in a fixed order.
template <class Vector, class Combine>
HM_INLINE auto reduce(Vector x, Combine combine) {
    HM_UNROLL
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
        x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
    return x[0];
}

// One number for each of a part's rows.
template <Type kType>
HM_INLINE Floats load_numbers(const uint8_t* data, int part) {
    if (kType == Type::F32) return load<Floats>(data + sizeof(Floats) * part);
    if (kType == Type::F16) return from_halves(data + sizeof(Floats) / 2 * part);
    return Floats(Words(widen_shorts(data + sizeof(Floats) / 2 * part)) << 16);
}

// Where sums have 16 bits, four steps of 6-bit weights overflow them. They fit if the weights' centre is taken off
// first, and wrapping on the way does no harm. So each 16 activations come with a start for the two sums in a lane.
constexpr int kWrappingCentre = 32;

struct InputWithStarts : Input256 {
    alignas(64) int32_t starts[16];  // two sums of eight activations each, times -kWrappingCentre
};

template <bool HasStarts>
struct BlockInputs {
    using Type = Input256;
};
template <>
struct BlockInputs<true> {
    using Type = InputWithStarts;
};
using BlockInput = BlockInputs<kNarrowSums>::Type;

// Running totals that do not fit in the registers beside the sums are better kept in memory on purpose, with one load
// and store a group, than spilled wherever the compiler likes.
constexpr bool stay_in_memory(int tokens, int parts) { return 2 * tokens * parts + kParts + 4 > kRegisters; }

// With vector stores. For `= {}` the compiler may use a string instruction, which takes dozens of cycles to start.
template <int Tokens, int Parts, class Total>
HM_INLINE void clear(Total (&totals)[Tokens][Parts], bool are_running = true) {
    Ints zero{};
    const auto hidden = Total(are_running && stay_in_memory(Tokens, Parts) ? opaque(zero) : zero);
    HM_UNROLL
    for (int i = 0; i < Tokens * Parts; ++i) totals[i / Parts][i % Parts] = hidden;
}

// This also has packed bytes loaded again for their other bits, which is cheaper than holding them.
template <int Tokens, int Parts, class Total>
HM_INLINE void end_group(Total (&totals)[Tokens][Parts]) {
    if constexpr (stay_in_memory(Tokens, Parts))
        asm volatile("" : : "r"(totals) : "memory");
    else
        asm volatile("" ::: "memory");
}

// totals += scale(part) * the dot products of `Steps` steps of weights(step, part) with each token's bytes from `at`.
// If it HasStarts, each token's sums start from the 32 bits at its byte `start_at`.
template <int Steps, bool HasStarts, int Tokens, int Parts, class Weights, class Scale>
HM_INLINE void add_steps(const Weights& weights, const int8_t* const (&x)[Tokens], size_t at, size_t start_at,
                         const Scale& scale, Ints (&totals)[Tokens][Parts]) {
    // The parts that share a token's broadcast at once. Where a tile has several, the compiler holds all broadcasts.
    constexpr int kSharing = kParts == 1 ? Parts : 1;
    Ints sums[Tokens][Parts] = {};
    if constexpr (HasStarts) {
        HM_UNROLL
        for (int i = 0; i < Tokens * Parts; ++i)
            sums[i / Parts][i % Parts] = Ints{} + load<int32_t>(x[i / Parts] + start_at);
    }
    HM_UNROLL
    for (int step = 0; step < Steps; ++step) {
        HM_UNROLL
        for (int first = 0; first < Parts; first += kSharing) {
            Ints fours[kSharing];
            HM_UNROLL
            for (int i = 0; i < kSharing; ++i) fours[i] = weights(step, first + i);
            HM_UNROLL
            for (int i = 0; i < Tokens * kSharing; ++i) {
                Ints& sum = sums[i / kSharing][first + i % kSharing];
                sum = mac(sum, fours[i % kSharing], x[i / kSharing] + at, step, step == 0 && !HasStarts);
            }
        }
    }
    HM_UNROLL
    for (int part = 0; part < Parts; ++part) {
        HM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            totals[t][part] = add_scaled(totals[t][part], sums[t][part], scale(part));
            // Or else the compiler regroups several groups' terms, and spills them.
            if (kSharing > 1 && !stay_in_memory(Tokens, Parts)) opaque(totals[t][part]);
        }
    }
}

template <int N>
struct Count {
    static constexpr int value = N;
};

template <int Most, class Run>
HM_INLINE void with_count(int count, int first, const Run& run) {
    if (count == Most) return run(Count<Most>{}, first);
    if constexpr (Most > 1) with_count<Most - 1>(count, first, run);
}

// Calls run(Count<n>, first token) on groups of at most Most tokens, so that their sums can live in registers. The
// last two groups share what is left (4 + 1 becomes 3 + 2), because a lone token wastes the most.
template <int Most, class Run>
HM_INLINE void for_token_groups(int tokens, const Run& run) {
    for (int first = 0, count; first < tokens; first += count) {
        const int left = tokens - first;
        count = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
        with_count<Most>(count, first, run);
    }
}

// The tiles that a kernel multiplies side by side. Their parts are numbered one after another.
template <int Count>
struct Tiles {
    static constexpr int kCount = Count, kAllParts = Count * kParts;

    const uint8_t* first;
    const uint8_t* next;  // what to prefetch, unless they are streams
    size_t bytes_apart;
    int cols;
    const void* const* inputs;
    float* out;
    int out_stride, rows_apart;

    // The tile of that part, which has the number `part % kParts` there.
    HM_INLINE const uint8_t* of(int part) const { return first + part / kParts * bytes_apart; }
    // The same, with its weights taken from a copy.
    template <class Copy>
    HM_INLINE Tiles reading(const Copy (&copies)[Count]) const {
        Tiles changed = *this;
        changed.first = reinterpret_cast<const uint8_t*>(copies);
        changed.bytes_apart = sizeof(Copy);
        return changed;
    }
    HM_INLINE void prefetch_next(size_t at) const {
        for (int tile = 0; Count <= kPanelTiles && tile < Count; ++tile) prefetch(next + tile * bytes_apart + at);
    }
    // Where the outputs of a part's whole tile go.
    HM_INLINE float* out_of(int token, int part) const { return out + token * out_stride + part / kParts * rows_apart; }

    template <int Tokens>
    HM_INLINE void store_sums(const Floats (&sums)[Tokens][kAllParts], int first_token) const {
        HM_UNROLL
        for (int i = 0; i < Tokens * kAllParts; ++i) {
            const int t = i / kAllParts, part = i % kAllParts;
            store(out_of(first_token + t, part) + part % kParts * kLanes, sums[t][part]);
        }
    }
};

// The job's tiles from number `from` on, `Count` at a time as far as those go, and then one at a time.
template <int Count, class Multiply>
HM_INLINE void for_each_panel(const TileJob& job, int from, const Multiply& multiply) {
    for (; from + Count <= job.tiles; from += Count) {
        const uint8_t* own = job.tile + from * job.tile_bytes;
        const uint8_t* next = from + Count < job.tiles ? own + Count * job.tile_bytes : job.next;
        multiply(Tiles<Count>{own, next, job.tile_bytes, job.cols, job.inputs, job.out + from * kTileRows,
                              job.out_stride, kTileRows});
    }
    if constexpr (Count > 1) for_each_panel<1>(job, from, multiply);
}

// A core reads memory fastest as several long streams, which its own prefetcher follows: on Zen 3, up to a quarter
// faster than one stream with our prefetches. So where the registers allow, the four quarters of a job go side by side.
constexpr int kStreams = 4, kStreamTokens = 2 / kParts;

// Calls multiply(Count<tokens>, Tiles<kStreams>) if the job has few enough tokens. Returns how many tiles that took.
template <class Multiply>
HM_INLINE int multiply_as_streams(const TileJob& job, const Multiply& multiply) {
    constexpr int kHeadLines = 8;  // of each of the next job's streams, which the core cannot foresee
    const int length = job.tokens <= kStreamTokens ? job.tiles / kStreams : 0;
    const size_t apart = length * job.tile_bytes;
    for (int tile = 0; tile < length; ++tile) {
        if (tile + 1 == length)
            for (int line = 0; line < kHeadLines * kStreams; ++line)
                prefetch(job.next + line % kStreams * apart + line / kStreams * kStepBytes);
        const Tiles<kStreams> tiles{job.tile + tile * job.tile_bytes,
                                    nullptr,
                                    apart,
                                    job.cols,
                                    job.inputs,
                                    job.out + tile * kTileRows,
                                    job.out_stride,
                                    length * kTileRows};
        with_count<kStreamTokens>(job.tokens, 0, [&](auto count, int) { multiply(count, tiles); });
    }
    return length * kStreams;
}

// Calls multiply(Count<tokens>, tiles, first token) so as to cover the job.
// The core's prefetcher loses track of a kernel that does not read its tile in order.
template <int MostTokens, int PanelTiles = kPanelTiles, bool ReadsInOrder = true, class Multiply>
HM_INLINE void cover(const TileJob& job, const Multiply& multiply) {
    int done = 0;
    if constexpr (ReadsInOrder && kStreamTokens > 0)
        done = multiply_as_streams(job, [&](auto count, const auto& tiles) { multiply(count, tiles, 0); });
    for_each_panel<PanelTiles>(job, done, [&](const auto& tiles) {
        for_token_groups<MostTokens>(job.tokens, [&](auto count, int first) { multiply(count, tiles, first); });
    });
}

}  // namespace
}  // namespace hm
