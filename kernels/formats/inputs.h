// Activations as the integer kernels read them. Data only, so that ISA files can include it.
//
// Arrays marked "paired" store each four values in the order 0, 2, 1, 3. A lane of scales splits cheaply into its
// even and its odd bytes, and this puts their partners side by side for a 16-bit multiply-add.
#pragma once

#include <cstdint>

namespace hm {

// For K-quants: one scale for 256 values, and the sums that fold minimums and offsets out of the inner loop.
struct alignas(64) Input256 {
    int8_t q[256];
    int16_t sums16[16];  // paired
    int16_t sums32[8];   // paired
    float scale;
};

// For runs of 16 or 32 weights under a float scale.
template <int Count>
struct InputRun {
    int8_t q[Count];
    float scale, sum;  // the sum of q
    int32_t start;     // -128 times that, from which a dot product starts if its weights have 128 added
};

// For static W8A8: this header, then the whole row.
struct alignas(32) InputRow {
    float scale;  // 1, or NaN to pass one on. The range's scale is already part of the weights' scales.
    int32_t sum;
};

// Static W8A8 takes q = round(x / scale + offset). Any other matrix has a scale of 0.
struct InputRange {
    float scale = 0, offset = 0;
};

}  // namespace hm
