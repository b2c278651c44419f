// The scaling primitives of any instruction set whose dot product sums in 32 bits.
#pragma once

#include "isa/simd/types.h"

namespace hm {
namespace {

constexpr bool kNarrowSums = false;

HM_INLINE Ints as_scale(Ints bytes, int index) { return Ints(Words(bytes) << (24 - 8 * index)) >> 24; }
HM_INLINE Ints add_scaled(Ints total, Ints sum, Ints scale) { return total + sum * scale; }

}  // namespace
}  // namespace hm
