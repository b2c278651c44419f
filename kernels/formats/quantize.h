// Quantizers: one block of finite floats in, one standard GGML block out, with least squared error as the goal.
#pragma once

#include <cstdint>

namespace hm {

void quantize_q2_k(const float* weights, uint8_t* out);
void quantize_q3_k(const float* weights, uint8_t* out);
void quantize_q4_k(const float* weights, uint8_t* out);
void quantize_q5_k(const float* weights, uint8_t* out);
void quantize_q6_k(const float* weights, uint8_t* out);

void quantize_iq4_nl(const float* weights, uint8_t* out);
void quantize_q5_0(const float* weights, uint8_t* out);
void quantize_q8_0(const float* weights, uint8_t* out);

}  // namespace hm
