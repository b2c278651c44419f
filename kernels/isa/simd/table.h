// Every kernel of one vector instruction set. A new weight type is a layout and a row here.
#pragma once

#include "isa/simd/blocks_256.h"
#include "isa/simd/blocks_32.h"
#include "isa/simd/encode.h"
#include "isa/simd/floats.h"
#include "isa/simd/recurrent.h"
#include "isa/simd/rowwise.h"

namespace hm {
namespace {

template <class Many = ByLanes>
constexpr Isa vector_isa(const char* name) {
    return {
        name,
        {
            {nullptr, multiply_floats<Type::F32>},
            {nullptr, multiply_floats<Type::F16>},
            {nullptr, multiply_floats<Type::BF16>},
            {&kEncoderRow, multiply_w8a8},
            {&kEncoder32, multiply_32<Nibbles<Type::F16, 4, false>>},  // Q4_0
            {&kEncoder32, multiply_32<Nibbles<Type::F16, 4, true>>},   // Q4_1
            {&kEncoder32, multiply_32<Nibbles<Type::F16, 5, false>>},  // Q5_0
            {&kEncoder32, multiply_32<Nibbles<Type::F16, 5, true>>},   // Q5_1
            {&kEncoder32, multiply_32<Q8_0>},
            {&kEncoder32, multiply_32<IQ4_NL>},
            {&kEncoder32, multiply_32<IQ4_XS>},
            {&kEncoder256, multiply_256<Type::Q2_K, Many>},
            {&kEncoder256, multiply_256<Type::Q3_K, Many>},
            {&kEncoder256, multiply_256<Type::Q4_K, Many>},
            {&kEncoder256, multiply_256<Type::Q5_K, Many>},
            {&kEncoder256, multiply_256<Type::Q6_K, Many>},
            {&kEncoder32, multiply_32<Nibbles<Type::BF16, 4, false>>},  // I4_32_BF16
            {&kEncoder32, multiply_32<Nibbles<Type::F32, 4, false>>},   // I4_32
            {&kEncoder256, multiply_256<Type::I4_256, Many>},
        },
        swiglu,
        exp_scores,
        blend,
        to_halves,
        sigmoid_gate,
        gated_norm,
        convolve,
        read_state,
        update_state,
        read_streams,
        peak_int8_loop<Many>,
    };
}

}  // namespace
}  // namespace hm
