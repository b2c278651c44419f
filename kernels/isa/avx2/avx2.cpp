// The element-wise AVX2 kernels, and the table of all of them.
#include "isa/avx2/avx2.h"

namespace hm::avx2 {
namespace {

HM_INLINE Floats all(float value) { return _mm256_set1_ps(value); }

// Keeps a NaN: min and max return their second operand when they meet one.
HM_INLINE Floats clamp(Floats x, float limit) { return _mm256_min_ps(all(limit), _mm256_max_ps(all(-limit), x)); }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^6 is good to 2e-7. The limit keeps the result
// and its products clear of subnormals, which are slow on Intel cores.
HM_INLINE Floats exp(Floats x) {
    x = clamp(x, 64);
    const Floats shifted = _mm256_fmadd_ps(x, all(1.44269504f), all(0x1.8p23f + 127));  // n + 127 in the low bits
    const Floats n = shifted - (0x1.8p23f + 127);
    const Floats r = _mm256_fnmadd_ps(n, all(1.42860682e-6f), _mm256_fnmadd_ps(n, all(0.693145752f), x));
    constexpr float kTerms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = all(1 / 720.f);
    HM_UNROLL
    for (float term : kTerms) series = _mm256_fmadd_ps(series, r, all(term));
    return series * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(shifted), 23));
}

template <class Combine>
HM_INLINE float reduce(Floats x, Combine combine) {
    x = combine(x, _mm256_permute2f128_ps(x, x, 1));
    x = combine(x, _mm256_permute_ps(x, 0x4e));
    return combine(x, _mm256_permute_ps(x, 0xb1))[0];
}

void swiglu(const float* gate, const float* up, float* out) {
    for (int i = 0; i < kTileRows; i += 8) {
        const Floats x = _mm256_loadu_ps(gate + i);
        _mm256_storeu_ps(out + i, x / (1 + exp(-x)) * _mm256_loadu_ps(up + i));
    }
}

ScoreStats exp_scores(float* scores, int visible, float scale) {
    const int whole = visible / 8 * 8;
    const Floats in_tail = _mm256_castsi256_ps(
        _mm256_cmpgt_epi32(_mm256_set1_epi32(visible % 8), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
    Floats largest = all(scores[0]);
    for (int i = 0; i < whole; i += 8) largest = _mm256_max_ps(largest, _mm256_loadu_ps(scores + i));
    if (whole < visible)
        largest = _mm256_blendv_ps(largest, _mm256_max_ps(largest, _mm256_loadu_ps(scores + whole)), in_tail);
    const float max = scale * reduce(largest, [](Floats a, Floats b) { return _mm256_max_ps(a, b); });

    Floats sum = _mm256_setzero_ps();
    for (int i = 0; i < kPageSize; i += 8) {
        Floats weight = _mm256_setzero_ps();
        if (i < visible) weight = exp(_mm256_fmsub_ps(_mm256_loadu_ps(scores + i), all(scale), all(max)));
        if (i == whole) weight = _mm256_and_ps(weight, in_tail);
        _mm256_storeu_ps(scores + i, weight);
        sum += weight;
    }
    return {max, reduce(sum, [](Floats a, Floats b) { return a + b; })};
}

void blend(float* sum, float keep, const float* x, float weight, int count) {
    for (int i = 0; i < count; i += 8)
        _mm256_storeu_ps(sum + i,
                         _mm256_fmadd_ps(_mm256_loadu_ps(x + i), all(weight), _mm256_loadu_ps(sum + i) * keep));
}

void to_halves(const float* x, int count, Half* out) {
    for (int i = 0; i < count; i += 8)
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                         _mm256_cvtps_ph(clamp(_mm256_loadu_ps(x + i), 65504), _MM_FROUND_TO_NEAREST_INT));
}

uint64_t read_streams(const uint8_t* data, size_t bytes, int streams) {
    const size_t run = bytes / streams;
    Ints sum = _mm256_setzero_si256();
    for (size_t at = 0; at < run; at += 64)
        for (int s = 0; s < streams; ++s) sum ^= load(data + s * run + at) ^ load(data + s * run + at + 32);
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

// maddubs and a 16-bit add, with no loads and no widening: nothing in AVX2 multiplies bytes faster.
int64_t multiply_flat_out(int64_t rounds) {
    Ints sums[8] = {}, x = _mm256_set1_epi8(1);
    for (int64_t round = 0; round < rounds; ++round) {
        HM_UNROLL
        for (Ints& sum : sums) {
            asm volatile("" : "+x"(x), "+x"(sum));
            sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x));
        }
    }
    return rounds * 8 * 32;
}

}  // namespace
}  // namespace hm::avx2

const hm::Isa hm::kAvx2{
    "avx2",
    {
        {nullptr, avx2::multiply_floats<Type::F32>},
        {nullptr, avx2::multiply_floats<Type::F16>},
        {nullptr, avx2::multiply_floats<Type::BF16>},
        {&avx2::kEncoderRow, avx2::multiply_w8a8},
        {&avx2::kEncoder32, avx2::multiply_32<Type::Q4_0>},
        {&avx2::kEncoder32, avx2::multiply_32<Type::Q4_1>},
        {&avx2::kEncoder32, avx2::multiply_32<Type::Q5_0>},
        {&avx2::kEncoder32, avx2::multiply_32<Type::Q5_1>},
        {&avx2::kEncoder32Wide, avx2::multiply_bytes<Type::Q8_0>},
        {&avx2::kEncoder32Wide, avx2::multiply_bytes<Type::IQ4_NL>},
        {&avx2::kEncoder32Wide, avx2::multiply_bytes<Type::IQ4_XS>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::Q2_K>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::Q3_K>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::Q4_K>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::Q5_K>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::Q6_K>},
        {&avx2::kEncoder32, avx2::multiply_32<Type::I4_32_BF16>},
        {&avx2::kEncoder32, avx2::multiply_32<Type::I4_32>},
        {&avx2::kEncoder256, avx2::multiply_256<Type::I4_256>},
    },
    avx2::swiglu,
    avx2::exp_scores,
    avx2::blend,
    avx2::to_halves,
    avx2::read_streams,
    avx2::multiply_flat_out,
};
