// Floats to int8 activations, with the same rounding as the scalar twin.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

// Compares bit patterns, so that a NaN wins and reaches the output instead of being rounded away.
HM_INLINE float scale_for(const float* x, int count) {
    Ints largest = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 8)
        largest = _mm256_max_epi32(largest, _mm256_and_si256(load(x + i), _mm256_set1_epi32(0x7fffffff)));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)))) / 127;
}

// Sixteen int8 values, in order, as int16.
HM_INLINE Ints to_int8(const float* x, InputRange range) {
    if (range.scale == 0) return _mm256_setzero_si256();
    const auto eight = [&](const float* at) {
        const Floats level = _mm256_loadu_ps(at) / range.scale + range.offset;
        return _mm256_cvtps_epi32(_mm256_min_ps(_mm256_max_ps(level, _mm256_set1_ps(-128)), _mm256_set1_ps(127)));
    };
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(eight(x), eight(x + 8)), 0xd8);
}

HM_INLINE Ints paired(Ints x) { return _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(x, 0xd8), 0xd8); }
HM_INLINE void store(void* at, Ints x) { _mm256_storeu_si256(static_cast<Ints*>(at), x); }

struct Sums {
    int first, second;
};

// Writes 32 values, and returns the sum of each 16.
HM_INLINE Sums encode_narrow(const float* x, InputRange range, int8_t* out) {
    const Ints bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(to_int8(x, range), to_int8(x + 16, range)), 0xd8);
    store(out, bytes);
    // Sums of eight bytes each, made unsigned by adding 128 to every byte.
    const Ints eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    return {static_cast<int>(eights[0] + eights[1]) - 16 * 128, static_cast<int>(eights[2] + eights[3]) - 16 * 128};
}

void encode_256(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<Input256*>(out); cols > 0; cols -= 256, x += 256, ++block) {
        const InputRange range{block->scale = scale_for(x, 256), 0};
        HM_UNROLL
        for (int group = 0; group < 8; ++group) {
            const auto [first, second] = encode_narrow(x + 32 * group, range, block->q + 32 * group);
            block->sums16[group / 2 * 4 + group % 2] = first;
            block->sums16[group / 2 * 4 + group % 2 + 2] = second;
            block->sums32[group / 4 * 4 + group % 2 * 2 + group / 2 % 2] = first + second;
        }
    }
}

void encode_32(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<Input32*>(out); cols > 0; cols -= 32, x += 32, ++block) {
        block->scale = scale_for(x, 32);
        const auto [first, second] = encode_narrow(x, {block->scale, 0}, block->q);
        block->sum = first + second;
    }
}

HM_INLINE void encode_wide(const float* x, int count, InputRange range, int16_t* out) {
    for (int i = 0; i < count; i += 16) store(out + i, paired(to_int8(x + i, range)));
}

void encode_32_wide(const float* x, int cols, InputRange, void* out) {
    for (auto* block = static_cast<Input32Wide*>(out); cols > 0; cols -= 32, x += 32, ++block) {
        block->scale = scale_for(x, 32);
        encode_wide(x, 32, {block->scale, 0}, block->q);
    }
}

void encode_row(const float* x, int cols, InputRange range, void* out) {
    auto* header = static_cast<InputRow*>(out);
    header->scale = 1;
    if (range.scale == 0) header->scale = range.scale = scale_for(x, cols);
    encode_wide(x, cols, range, reinterpret_cast<int16_t*>(header + 1));
}

}  // namespace

const Encoder kEncoder256{[](int cols) { return cols / 256 * sizeof(Input256); }, encode_256};
const Encoder kEncoder32{[](int cols) { return cols / 32 * sizeof(Input32); }, encode_32};
const Encoder kEncoder32Wide{[](int cols) { return cols / 32 * sizeof(Input32Wide); }, encode_32_wide};
const Encoder kEncoderRow{[](int cols) { return sizeof(InputRow) + cols * sizeof(int16_t); }, encode_row};

}  // namespace hm::avx2
