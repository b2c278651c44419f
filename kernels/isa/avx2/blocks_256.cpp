// Blocks of 256 with integer scales: the K-quants. maddubs results add up in 16 bits, one madd then both widens and
// scales them, minimums are folded in through the activations' sums, and floats appear once a block.
#include "isa/avx2/layouts_256.h"

namespace hm::avx2 {
namespace {

constexpr int kSteps = 64;

// Byte `index` of each lane, sign-extended into both of the lane's 16-bit halves.
HM_INLINE Ints spread_byte(Ints x, int index) {
    const Ints lanes = _mm256_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12,  //
                                        0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12);
    return odd_signed_bytes(_mm256_shuffle_epi8(x, lanes | _mm256_set1_epi8(index)));
}

// A block's scales, ready to multiply with.
template <class Layout>
struct Scales {
    Ints of_group[Layout::kGroups][2];
    Ints offsets[Layout::kGroups / 2][2];  // what two groups subtract from each weight, in "paired" order
    Floats d[2], dmin[2];

    HM_INLINE explicit Scales(const uint8_t* block) {
        const uint8_t* units = block + kTileRows * Layout::kUnits;
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            d[half] = load_numbers<Layout::kUnitType>(units, half);
            if (!Layout::kCentre) dmin[half] = load_numbers<Type::F16>(units + kTileRows * sizeof(Half), half);
            HM_UNROLL
            for (int quad = 0; quad < Layout::kGroups / 4; ++quad) {
                Ints bytes = Layout::scales(block, quad, half);
                HM_UNROLL
                for (int i = 0; i < 4; ++i) of_group[4 * quad + i][half] = spread_byte(bytes, i);
                if constexpr (!Layout::kCentre) bytes = Layout::mins(block, quad, half);
                constexpr int kShift = Layout::kCentre ? __builtin_ctz(Layout::kCentre) : 0;
                offsets[2 * quad][half] = _mm256_slli_epi16(even_signed_bytes(bytes), kShift);
                offsets[2 * quad + 1][half] = _mm256_slli_epi16(odd_signed_bytes(bytes), kShift);
            }
        }
    }
};

// Reads a block whose weights have been taken apart once, in L1, for many tokens.
struct Unpacked {
    static constexpr int kBytes = 0, kSpanSteps = 8;

    static HM_INLINE Ints weights(const uint8_t* block, int span, int step, int half) {
        return load_step(block, kSpanSteps * span + step, half);
    }
};

// Adds block number `index` of the tile, times Tokens tokens from `first` on, to the job's output.
template <int Tokens, class Reader, class Layout>
HM_INLINE void add_block(const uint8_t* block, const Scales<Layout>& scales, int index, const TileJob& job, int first) {
    constexpr int kSpans = kSteps / Reader::kSpanSteps, kSpanBytes = Reader::kBytes / kSpans;
    const Input256* x[Tokens];
    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Input256*>(job.inputs[first + t]) + index;

    Ints wide[Tokens][2] = {};
    // A loop, because the unrolled whole would overflow the core's cache of decoded instructions.
    HM_LOOP
    for (int span = 0; span < kSpans; ++span) {
        Ints narrow[Tokens][2] = {};
        HM_UNROLL
        for (int step = 0; step < Reader::kSpanSteps; ++step) {
            if (step * kStepBytes < kSpanBytes)
                prefetch(job.next + (index * kSpans + span) * kSpanBytes + step * kStepBytes);
            multiply_step(Reader::weights(block, span, step, 0), Reader::weights(block, span, step, 1), x,
                          4 * (span * Reader::kSpanSteps + step), step % Layout::kStepsPerSum == 0, narrow);
            if ((step + 1) % Layout::kStepsPerSum) continue;
            const Ints* scale = scales.of_group[span * (Layout::kGroups / kSpans) + step * Layout::kGroups / kSteps];
            HM_UNROLL
            for (int half = 0; half < 2; ++half) {
                HM_UNROLL
                for (int t = 0; t < Tokens; ++t) {
                    Ints sum = _mm256_madd_epi16(narrow[t][half], scale[half]);
                    asm("vpaddd %1, %0, %0" : "+x"(sum) : "xm"(wide[t][half]));  // these need not stay in registers
                    wide[t][half] = sum;
                }
            }
            asm volatile("" ::: "memory");  // reload packed bytes for their other bits: cheaper than spilling them
        }
    }

    HM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
        const int16_t* sums = Layout::kGroups == 8 ? x[t]->sums32 : x[t]->sums16;
        HM_UNROLL
        for (int half = 0; half < 2; ++half) {
            Ints offset = _mm256_madd_epi16(broadcast(sums), scales.offsets[0][half]);
            HM_UNROLL
            for (int pair = 1; pair < Layout::kGroups / 2; ++pair)
                add_32(offset, _mm256_madd_epi16(broadcast(sums + 2 * pair), scales.offsets[pair][half]));
            const Floats dot = Layout::kCentre
                                   ? _mm256_cvtepi32_ps(_mm256_sub_epi32(wide[t][half], offset)) * scales.d[half]
                                   : _mm256_fmsub_ps(_mm256_cvtepi32_ps(wide[t][half]), scales.d[half],
                                                     _mm256_cvtepi32_ps(offset) * scales.dmin[half]);
            float* out = job.out + (first + t) * job.out_stride + 8 * half;
            _mm256_storeu_ps(out, _mm256_fmadd_ps(dot, _mm256_set1_ps(x[t]->scale), _mm256_loadu_ps(out)));
        }
    }
}

template <int Tokens, class Layout>
__attribute__((noinline)) void add_packed(const TileJob& job) {
    for (int index = 0; index < job.cols / 256; ++index) {
        const uint8_t* block = job.tile + index * Layout::kBytes;
        add_block<Tokens, Layout>(block, Scales<Layout>(block), index, job, 0);
    }
}

template <int Tokens, class Layout>
__attribute__((noinline)) void add_unpacked(const uint8_t* block, const Scales<Layout>& scales, int index,
                                            const TileJob& job, int first) {
    add_block<Tokens, Unpacked>(block, scales, index, job, first);
}

constexpr int kGroupTokens = 4;

}  // namespace

template <Type kType>
void multiply_256(const TileJob& job) {
    using Layout = Layout256<kType>;
    for (int t = 0; t < job.tokens; ++t)
        for (int half = 0; half < 2; ++half) _mm256_storeu_ps(job.out + t * job.out_stride + 8 * half, Floats{});
    if (job.tokens <= kGroupTokens)
        return with_count<kGroupTokens>(job.tokens, 0, [&](auto count, int) { add_packed<count.value, Layout>(job); });

    for (int index = 0; index < job.cols / 256; ++index) {
        const uint8_t* block = job.tile + index * Layout::kBytes;
        alignas(64) Ints weights[kSteps / Layout::kSpanSteps][Layout::kSpanSteps][2];
        HM_LOOP
        for (int span = 0; span < kSteps / Layout::kSpanSteps; ++span) {
            HM_UNROLL
            for (int step = 0; step < Layout::kSpanSteps; ++step) {
                weights[span][step][0] = Layout::weights(block, span, step, 0);
                weights[span][step][1] = Layout::weights(block, span, step, 1);
            }
        }
        const Scales<Layout> scales(block);
        // The next tile's block is fetched a part with each group of tokens: all at once would stall the core.
        const uint8_t* next = job.next + index * Layout::kBytes;
        const int bytes_per_token = (Layout::kBytes + job.tokens - 1) / job.tokens;
        int fetched = 0;
        for_token_groups<kGroupTokens>(job.tokens, [&](auto count, int first) {
            for (; fetched < (first + count.value) * bytes_per_token; fetched += kStepBytes) prefetch(next + fetched);
            add_unpacked<count.value>(reinterpret_cast<const uint8_t*>(weights), scales, index, job, first);
        });
    }
}

template void multiply_256<Type::Q2_K>(const TileJob&);
template void multiply_256<Type::Q3_K>(const TileJob&);
template void multiply_256<Type::Q4_K>(const TileJob&);
template void multiply_256<Type::Q5_K>(const TileJob&);
template void multiply_256<Type::Q6_K>(const TileJob&);
template void multiply_256<Type::I4_256>(const TileJob&);

}  // namespace hm::avx2
