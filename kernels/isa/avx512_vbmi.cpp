// AVX-512 with VBMI, as from Ice Lake and Zen 4 on. Its byte permute looks up 64 codewords at once in a table of 128.
// Only the codebook types gain by that, so the other kernels are plain AVX-512's.
#define HM_TABLE_BYTES 128
#include "isa/avx512.h"

namespace hm {
namespace {

HM_INLINE Bytes look_up_wide(const uint8_t* table, Bytes indices) {
    return __builtin_shuffle(load<Bytes>(table), load<Bytes>(table + sizeof(Bytes)), indices);
}

}  // namespace
}  // namespace hm

#include "isa/simd/blocks_256.h"

hm::Isa hm::avx512_vbmi() {
    Isa isa = kAvx512Vnni;
    isa.name = "avx512_vbmi";
    set_codebook_matmuls<ByLanes>(isa);
    return isa;
}
