// The small ops, each of which treats every token on its own. They take a few percent of a step, so they are portable.
#pragma once

#include "ops/context.h"

namespace hm {

// out = x / rms(x) * weight + bias. `bias` may be null.
void rms_norm(Context& context, Rows<const float> x, const float* weight, const float* bias, float epsilon,
              Rows<float> out);

// out = a + b
void add(Context& context, Rows<const float> a, Rows<const float> b, Rows<float> out);

// out = x * factor
void scale(Context& context, Rows<const float> x, float factor, Rows<float> out);

// out[i] = x[indices[i]]
void take_rows(Context& context, Rows<const float> x, const int32_t* indices, Rows<float> out);

// angles[t] = the cosines, then the sines, of positions[t] * frequencies.
void rotary_angles(Context& context, const int32_t* positions, const float* frequencies, Rows<float> angles);

// Turns value i of each head with value i + D / 2, where D is the width of `angles`.
void rotary(Context& context, Rows<const float> x, Rows<const float> angles, Rows<float> out);

// The largest logits of each token (ties go to the lower id), weighted by the softmax among them.
void route(Context& context, Rows<const float> logits, Rows<int32_t> ids, Rows<float> weights);

}  // namespace hm
