// AVX2. Results of maddubs add up in 16 bits, and one madd then both widens and scales them: 9 multiplies for 256
// products.
#include "isa/x86_256.h"

namespace hm {
namespace {

constexpr bool kNarrowSums = true;

HM_INLINE Ints products(Ints weights, Ints x) { return Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))); }

HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) {
    // In assembly, because the compiler regroups a chain of integer sums at the price of spilling its terms.
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products(weights, x)));
    return sum;
}

HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool fresh) {
    return fresh ? products(weights, broadcast(x + 4 * step)) : mac_vectors(sum, weights, broadcast(x + 4 * step));
}

// The signs move to one operand, and with levels of up to 127 no pair of products overflows.
HM_INLINE Ints add_quads(Ints total, Ints bytes, const int8_t* four) {
    const auto x = __m256i(broadcast(four));
    const Ints pairs = products(Ints(_mm256_abs_epi8(x)), Ints(_mm256_sign_epi8(__m256i(bytes), x)));
    return total + madd(pairs, Ints{} + 0x10001);
}

// In both of the lane's 16-bit halves.
HM_INLINE Ints as_scale(Ints bytes, int index) {
    const Ints lanes{0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c};
    return Ints(Shorts(look_up(bytes, lanes + index * 0x01010101)) >> 8);
}

HM_INLINE Ints add_scaled(Ints total, Ints sum, Ints scale) { return total + madd(sum, scale); }

}  // namespace
}  // namespace hm

#include "isa/simd/table.h"

const hm::Isa hm::kAvx2 = vector_isa("avx2");
