#include "isa/neon.h"
// After the primitives.
#include "isa/simd/table.h"

const hm::Isa hm::kNeonDot = vector_isa("neon_dot");
