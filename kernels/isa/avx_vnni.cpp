// AVX-VNNI: the 256-bit dot product of Intel's cores from Alder Lake on.
#ifdef HM_SIMDE
#include <simde/x86/avx512/dpbusd.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

#include "isa/x86_256.h"
// It needs the vector size.
#include "isa/simd/wide_sums.h"

namespace hm {
namespace {

HM_INLINE Ints mac_vectors(Ints sum, Ints weights, Ints x) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(x)));
}

HM_INLINE Ints mac(Ints sum, Ints weights, const int8_t* x, int step, bool) {
    return mac_vectors(sum, weights, broadcast(x + 4 * step));
}

HM_INLINE Ints add_quads(Ints total, Ints bytes, const int8_t* four) {
    return mac_vectors(total, bytes, broadcast(four));
}

}  // namespace
}  // namespace hm

#include "isa/simd/table.h"

const hm::Isa hm::kAvxVnni = vector_isa("avx_vnni");
