// Q4_K and Q6_K. One loop serves both; a format only says how to read a block of 16 rows x 256 weights:
//   weights(step, half)   four unsigned weights a lane
//   scale(group, half)    the group's integer scale, in both 16-bit halves of each lane
//   offsets(pair, half)   what two groups subtract from each weight, to multiply with the activations' sums
//   kStepsPerSum          how many maddubs results fit in 16 bits; one madd then both widens and scales them
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

constexpr int kSteps = 64;

// Moves byte `index` of each lane to the low or the high byte of both of the lane's 16-bit halves.
HM_INLINE Ints spread_byte(Ints x, int index, bool high) {
    const auto lane = [=](unsigned first) {
        const unsigned word = high ? (first + index) << 8 | 0x80 : 0x8000 | (first + index);
        return static_cast<int>(word << 16 | word);
    };
    return _mm256_shuffle_epi8(
        x, _mm256_setr_epi32(lane(0), lane(4), lane(8), lane(12), lane(0), lane(4), lane(8), lane(12)));
}

struct Q4K {
    static constexpr int kBytes = kTileRows * sizeof(BlockQ4_K), kGroups = 8, kStepsPerSum = 8;  // 8 x 2 x 15 x 128
    static constexpr bool kHasMins = true;

    const uint8_t* data;
    Floats d[2], dmin[2];
    Ints scales[2][2], mins[2][2];  // [groups 0-3 or 4-7][half]

    HM_INLINE explicit Q4K(const uint8_t* block) : data(block) {
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Ints order = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            const Ints units = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(load_step(data, 0, half), order), 0xd8);
            d[half] = _mm256_cvtph_ps(_mm256_castsi256_si128(units));
            dmin[half] = _mm256_cvtph_ps(_mm256_extracti128_si256(units, 1));
            const Ints a = load_step(data, 1, half), b = load_step(data, 2, half), c = load_step(data, 3, half);
            scales[0][half] = mask_bytes(a, 63);
            mins[0][half] = mask_bytes(b, 63);
            scales[1][half] = mask_bytes(c, 15) | mask_bytes(_mm256_srli_epi16(a, 2), 48);
            mins[1][half] = mask_bytes(_mm256_srli_epi16(c, 4), 15) | mask_bytes(_mm256_srli_epi16(b, 2), 48);
        }
    }

    HM_INLINE Ints weights(int step, int half) const {
        const Ints both = load_step(data, 4 + step / 16 * 8 + step % 8, half);
        return mask_bytes(step / 8 % 2 ? _mm256_srli_epi16(both, 4) : both, 15);
    }
    HM_INLINE Ints scale(int group, int half) const { return spread_byte(scales[group / 4][half], group % 4, false); }
    HM_INLINE Ints offsets(int pair, int half) const {
        return pair % 2 ? odd_signed_bytes(mins[pair / 2][half]) : mins[pair / 2][half] & _mm256_set1_epi16(255);
    }
};

struct Q6K {
    static constexpr int kBytes = kTileRows * sizeof(BlockQ6_K), kGroups = 16, kStepsPerSum = 2;  // 2 x 2 x 63 x 128
    static constexpr bool kHasMins = false;

    const uint8_t* data;
    Floats d[2];

    HM_INLINE explicit Q6K(const uint8_t* block)
        : data(block), d{load_halves(block + 52 * kStepBytes, 0), load_halves(block + 52 * kStepBytes, 1)} {}

    HM_INLINE Ints weights(int step, int half) const {
        const int part = step / 32, run = step / 8 % 4;
        const Ints low = load_step(data, 16 * part + 8 * (run % 2) + step % 8, half);
        const Ints high = load_step(data, 32 + 8 * part + step % 8, half);
        const Ints top = run < 2 ? _mm256_slli_epi16(high, 4 - 2 * run) : run == 2 ? high : _mm256_srli_epi16(high, 2);
        return mask_bytes(run < 2 ? low : _mm256_srli_epi16(low, 4), 15) | mask_bytes(top, 48);
    }
    HM_INLINE Ints scale(int group, int half) const {
        return odd_signed_bytes(spread_byte(load_step(data, 48 + group / 4, half), group % 4, true));
    }
    HM_INLINE Ints offsets(int pair, int half) const {
        const Ints scales = load_step(data, 48 + pair / 2, half);
        return _mm256_slli_epi16(pair % 2 ? odd_signed_bytes(scales) : even_signed_bytes(scales), 5);
    }
};

// A block with its bit fields taken apart once, in L1, for many tokens.
template <class Packed>
struct Unpacked {
    static constexpr int kBytes = 0, kGroups = Packed::kGroups, kStepsPerSum = Packed::kStepsPerSum;
    static constexpr bool kHasMins = Packed::kHasMins;

    Ints all_weights[kSteps][2], all_scales[kGroups][2], all_offsets[kGroups / 2][2];
    Floats d[2], dmin[2];

    HM_INLINE explicit Unpacked(const Packed& block) {
        for (int half = 0; half < 2; ++half) {
            HM_UNROLL
            for (int step = 0; step < kSteps; ++step) all_weights[step][half] = block.weights(step, half);
            HM_UNROLL
            for (int group = 0; group < kGroups; ++group) all_scales[group][half] = block.scale(group, half);
            HM_UNROLL
            for (int pair = 0; pair < kGroups / 2; ++pair) all_offsets[pair][half] = block.offsets(pair, half);
            d[half] = block.d[half];
            if constexpr (kHasMins) dmin[half] = block.dmin[half];
        }
    }

    HM_INLINE Ints weights(int step, int half) const { return all_weights[step][half]; }
    HM_INLINE Ints scale(int group, int half) const { return all_scales[group][half]; }
    HM_INLINE Ints offsets(int pair, int half) const { return all_offsets[pair][half]; }
};

// Adds block number `index` of the tile, times Tokens tokens from `first` on, to the job's output.
template <int Tokens, class Block>
HM_INLINE void add_block(const Block& block, int index, const TileJob& job, int first) {
    const Input256* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Input256*>(job.inputs[first + t]) + index;
    const uint8_t* next = job.next + index * Block::kBytes;

    Ints wide[Tokens][2] = {}, narrow[Tokens][2] = {};
    HM_UNROLL
    for (int step = 0; step < kSteps; ++step) {
        if (step * kStepBytes < Block::kBytes) prefetch(next + step * kStepBytes);
        const Ints weights[2] = {block.weights(step, 0), block.weights(step, 1)};
        HM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            const Ints four = broadcast(x[t]->q + 4 * step);
            HM_UNROLL
            for (int half = 0; half < 2; ++half) {
                const Ints product = _mm256_maddubs_epi16(weights[half], four);
                narrow[t][half] = step % Block::kStepsPerSum ? _mm256_add_epi16(narrow[t][half], product) : product;
                settle(narrow[t][half]);
            }
        }
        if ((step + 1) % Block::kStepsPerSum) continue;
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Ints scale = block.scale(step * Block::kGroups / kSteps, half);
            HM_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                wide[t][half] = _mm256_add_epi32(wide[t][half], _mm256_madd_epi16(narrow[t][half], scale));
                settle(wide[t][half]);
            }
        }
        asm volatile("" ::: "memory");  // reload packed bytes for their other nibble: cheaper than spilling them
    }

    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        const int16_t* sums = Block::kGroups == 8 ? x[t]->sums32 : x[t]->sums16;
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            Ints offset = _mm256_setzero_si256();
            HM_UNROLL
            for (int pair = 0; pair < Block::kGroups / 2; ++pair)
                offset =
                    _mm256_add_epi32(offset, _mm256_madd_epi16(block.offsets(pair, half), broadcast(sums + 2 * pair)));
            Floats dot;
            if constexpr (Block::kHasMins)
                dot = _mm256_fmsub_ps(_mm256_cvtepi32_ps(wide[t][half]), block.d[half],
                                      _mm256_cvtepi32_ps(offset) * block.dmin[half]);
            else
                dot = _mm256_cvtepi32_ps(_mm256_sub_epi32(wide[t][half], offset)) * block.d[half];
            float* out = job.out + (first + t) * job.out_stride + 8 * half;
            _mm256_storeu_ps(out, _mm256_fmadd_ps(dot, _mm256_set1_ps(x[t]->scale), _mm256_loadu_ps(out)));
        }
    }
}

template <int Tokens, class Packed>
__attribute__((noinline)) void add_packed(const TileJob& job, int first) {
    for (int index = 0; index < job.cols / 256; ++index)
        add_block<Tokens>(Packed(job.tile + index * Packed::kBytes), index, job, first);
}

template <int Tokens, class Block>
__attribute__((noinline)) void add_unpacked(const Block& block, int index, const TileJob& job, int first) {
    add_block<Tokens>(block, index, job, first);
}

constexpr int kGroupTokens = 4, kUnpackFrom = 9;

template <class Packed>
void multiply(const TileJob& job) {
    for (int t = 0; t < job.tokens; ++t)
        for (int half = 0; half < 2; ++half) _mm256_storeu_ps(job.out + t * job.out_stride + 8 * half, Floats{});
    if (job.tokens < kUnpackFrom)
        return for_token_groups<kGroupTokens>(
            job.tokens, [&](auto count, int first) { add_packed<count.value, Packed>(job, first); });
    for (int index = 0; index < job.cols / 256; ++index) {
        const Unpacked<Packed> block{Packed(job.tile + index * Packed::kBytes)};
        for (int at = 0; at < Packed::kBytes; at += kStepBytes) prefetch(job.next + index * Packed::kBytes + at);
        for_token_groups<kGroupTokens>(
            job.tokens, [&](auto count, int first) { add_unpacked<count.value>(block, index, job, first); });
    }
}

}  // namespace

void multiply_q4_k(const TileJob& job) { multiply<Q4K>(job); }
void multiply_q6_k(const TileJob& job) { multiply<Q6K>(job); }

}  // namespace hm::avx2
