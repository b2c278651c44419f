// The kernels in this folder are written once, in GCC's vector types. An instruction set is a file that defines
// HM_VECTOR_BYTES, includes this header, defines the primitives below, and includes table.h.
//
//   kRegisters, kGroupTokens, kFloatTokens   how many vectors fit; how many tokens share one pass over the weights
//   kNarrowSums      whether `mac` sums in 16 bits, so that only so many results fit
//   kSignedWeights   whether `mac` takes signed weights; if not, unsigned ones
//   mac(sum, weights, x, step, fresh)   sum (or 0) + each lane's four weights . the bytes x[4 step] to x[4 step + 3]
//   mac_vectors(sum, weights, x)        the same with a vector of bytes; opaque(x) hides a value from the optimizer
//   as_scale(bytes, index), add_scaled(total, sum, scale)   total + sum * each lane's signed byte, in 32 bits
//   as_pairs(shorts), add_pairs(total, pairs, two)      total + each lane's two shorts . two[0], two[1]
//   add_quads(total, bytes, four)       likewise for four bytes, which have kQuadCentre added
//   look_up(table, indices)   bytes, within each 16
//   look_up_wide(table, indices)   bytes, from a table of HM_TABLE_BYTES, if that is defined. Higher bits are ignored.
//   fma, widen_bytes, widen_shorts, from_halves, store_bytes
//
// Everything has internal linkage, and no header with inline code of its own may be included: the linker could keep
// this file's copy of such a function for callers on any CPU.
#pragma once

#include "isa/isa.h"

#ifdef HM_SIMDE  // emulated and unrolled, the kernels would take many minutes to compile
#define HM_LAMBDA
#define HM_UNROLL
#else
#define HM_LAMBDA __attribute__((always_inline))
#define HM_UNROLL _Pragma("GCC unroll 64")
#endif
#define HM_INLINE inline HM_LAMBDA
#define HM_LOOP _Pragma("GCC unroll 1")

namespace hm {
namespace {

template <class T, int Bytes = HM_VECTOR_BYTES>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Bytes)));
};
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;  // for shifts, and for sums that may wrap
using Shorts = VectorOf<int16_t>::Type;
using Bytes = VectorOf<int8_t>::Type;
using Floats = VectorOf<float>::Type;

// A lane is one output row, so a tile's 16 rows are kParts vectors. One cache line, a step, holds four bytes of each.
constexpr int kLanes = HM_VECTOR_BYTES / 4, kParts = kTileRows / kLanes, kStepBytes = 64;

// With many tokens, so many tiles go side by side. A broadcast then serves two products at least, or else the loads
// would be what limits the rate.
constexpr int kPanelTiles = kParts == 1 ? 2 : 1;

template <class T = Ints>
HM_INLINE T load(const void* at) {
    T value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
HM_INLINE void store(void* at, T value) {
    __builtin_memcpy(at, &value, sizeof value);
}

HM_INLINE Floats all(float value) { return value - Floats{}; }

}  // namespace
}  // namespace hm
