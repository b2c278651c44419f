#include "ops/rowwise.h"

#include <cmath>
#include <numeric>

namespace hm {
namespace {

constexpr const char* kMisfit = "the operands' shapes do not fit together";

// Sixteen running sums: a fixed order that the compiler can still vectorize.
float sum_of_squares(const float* x, int count) {
    float sums[16] = {};
    int i = 0;
    for (; i + 16 <= count; i += 16)
        for (int lane = 0; lane < 16; ++lane) sums[lane] += x[i + lane] * x[i + lane];
    for (; i < count; ++i) sums[0] += x[i] * x[i];
    return std::accumulate(sums, sums + 16, 0.f);
}

// The places of the `count` largest values, largest first. They are distinct and in range even among NaNs.
void top_k(const float* values, int size, int count, int32_t* places) {
    for (int i = 0; i < size; ++i) {
        int at = std::min(i, count);
        for (; at > 0 && values[i] > values[places[at - 1]]; --at)
            if (at < count) places[at] = places[at - 1];
        if (at < count) places[at] = i;
    }
}

}  // namespace

void rms_norm(Context& context, Rows<const float> x, const float* weight, const float* bias, float epsilon,
              Rows<float> out) {
    require(out.has_shape(x.rows, x.cols), kMisfit);
    for_each_row(context, x.rows, x.cols, [&](int64_t t) {
        const float factor = 1 / std::sqrt(sum_of_squares(x[t], x.cols) / x.cols + epsilon);
        for (int i = 0; i < x.cols; ++i) out[t][i] = x[t][i] * factor * weight[i];
        if (bias)
            for (int i = 0; i < x.cols; ++i) out[t][i] += bias[i];
    });
}

void add(Context& context, Rows<const float> a, Rows<const float> b, Rows<float> out) {
    require(b.has_shape(a.rows, a.cols) && out.has_shape(a.rows, a.cols), kMisfit);
    for_each_row(context, a.rows, a.cols,
                 [&](int64_t t) { std::transform(a[t], a[t + 1], b[t], out[t], std::plus{}); });
}

void scale(Context& context, Rows<const float> x, float factor, Rows<float> out) {
    require(out.has_shape(x.rows, x.cols), kMisfit);
    for_each_row(context, x.rows, x.cols, [&](int64_t t) {
        std::transform(x[t], x[t + 1], out[t], [factor](float value) { return value * factor; });
    });
}

void take_rows(Context& context, Rows<const float> x, const int32_t* indices, Rows<float> out) {
    require(out.cols == x.cols, kMisfit);
    for_each_row(context, out.rows, x.cols, [&](int64_t i) {
        require(indices[i] >= 0 && indices[i] < x.rows, "a row index is out of range");
        std::copy_n(x[indices[i]], x.cols, out[i]);
    });
}

void rotary_angles(Context& context, const int32_t* positions, const float* frequencies, Rows<float> angles) {
    const int half = angles.cols / 2;
    for_each_row(context, angles.rows, 16 * angles.cols, [&](int64_t t) {
        for (int i = 0; i < half; ++i) {
            const float angle = positions[t] * frequencies[i];  // in float32, as the models were trained
            angles[t][i] = std::cos(angle);
            angles[t][half + i] = std::sin(angle);
        }
    });
}

void rotary(Context& context, Rows<const float> x, Rows<const float> angles, Rows<float> out) {
    const int half = angles.cols / 2;
    require(half > 0 && angles.rows == x.rows && x.cols % (2 * half) == 0 && out.has_shape(x.rows, x.cols), kMisfit);
    for_each_row(context, x.rows, x.cols, [&](int64_t t) {
        const float *cos = angles[t], *sin = angles[t] + half;
        for (int head = 0; head < x.cols; head += 2 * half) {
            const float* in = x[t] + head;
            float* __restrict turned = out[t] + head;
            for (int i = 0; i < half; ++i) turned[i] = in[i] * cos[i] - in[half + i] * sin[i];
            for (int i = 0; i < half; ++i) turned[half + i] = in[half + i] * cos[i] + in[i] * sin[i];
        }
    });
}

void route(Context& context, Rows<const float> logits, Rows<int32_t> ids, Rows<float> weights) {
    const int k = ids.cols;
    require(k > 0 && k <= logits.cols && ids.rows == logits.rows && weights.has_shape(ids.rows, k), kMisfit);
    for_each_row(context, logits.rows, 16 * logits.cols, [&](int64_t t) {
        top_k(logits[t], logits.cols, k, ids[t]);
        float sum = 0;
        for (int j = 0; j < k; ++j) sum += weights[t][j] = std::exp(logits[t][ids[t][j]] - logits[t][ids[t][0]]);
        for (int j = 0; j < k; ++j) weights[t][j] /= sum;
    });
}

}  // namespace hm
