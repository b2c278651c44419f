#include "isa/avx512.h"
// After the primitives.
#include "isa/simd/table.h"

const hm::Isa hm::kAvx512Vnni = vector_isa("avx512_vnni");
