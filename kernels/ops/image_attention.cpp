#include "ops/image_attention.h"

#include <cstring>

namespace hm {
namespace {

constexpr int kGroupsPerTask = 4;  // of kImageQueries. They share each page while it is in the core's own cache.
constexpr int kQueriesPerTask = kGroupsPerTask * kImageQueries;

// These three work on floats' bits, so that the compiler can turn their loops into vectors.
template <class To, class From>
To bits_as(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

// As integers, sizes keep their order, and a NaN is the largest. So it reaches the scale, and then the result.
int32_t size_of(float value) { return bits_as<int32_t>(value) & 0x7fffffff; }

// Adding the constant leaves the nearest integer in the low bits.
int16_t quantized(float value, float inverse) {
    return static_cast<int16_t>(bits_as<int32_t>(value * inverse + 0x1.8p23f));
}

float scale_for(int32_t size) { return bits_as<float>(size) / kImageLargest; }
float inverse_of(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// Returns their scale.
float quantize(const float* x, int count, int16_t* out) {
    int32_t size = 0;
    for (int i = 0; i < count; ++i) size = std::max(size, size_of(x[i]));
    const float scale = scale_for(size), inverse = inverse_of(scale);
    for (int i = 0; i < count; ++i) out[i] = quantized(x[i], inverse);
    return scale;
}

}  // namespace

ImageAttention::ImageAttention(Context& context, Rows<const float> keys, Rows<const float> values, int heads)
    : patches_(keys.rows),
      heads_(heads),
      dim_(keys.cols / std::max(heads, 1)),
      padded_dim_(ceil_div(dim_, kImageDimUnit) * kImageDimUnit),
      pages_(ceil_div(patches_, kPageSize)) {
    require(patches_ > 0 && heads > 0 && dim_ > 0 && keys.cols == heads * dim_ && values.has_shape(patches_, keys.cols),
            "the keys and values do not fit the heads");
    require(dim_ <= kMaxImageHeadDim, "a vision encoder's head may have 128 values at most");
    key_scales_.resize(size_t{1} * heads * pages_ * kPageSize);
    keys_.resize(key_scales_.size() * padded_dim_);
    values_.resize(keys_.size());
    value_scales_.resize(values.cols);
    context.pool.label("image attention's pages");
    context.pool.for_each(heads, [&](int64_t head) {
        int32_t sizes[kMaxImageHeadDim] = {};
        for (int patch = 0, dim = dim_; patch < patches_; ++patch)
            for (int i = 0; i < dim; ++i) sizes[i] = std::max(sizes[i], size_of(values[patch][head * dim + i]));
        std::transform(sizes, sizes + dim_, &value_scales_[head * dim_], scale_for);
    });
    context.pool.for_each(int64_t{heads} * pages_,
                          [&](int64_t task) { pack_page(keys, values, task / pages_, task % pages_); });
}

void ImageAttention::pack_page(Rows<const float> keys, Rows<const float> values, int head, int page) {
    const size_t first = (size_t{1} * head * pages_ + page) * kPageSize;
    float inverses[kMaxImageHeadDim];
    std::transform(&value_scales_[head * dim_], &value_scales_[head * dim_] + dim_, inverses, inverse_of);
    int16_t* by_dim = &values_[first * padded_dim_];
    for (int at = 0, count = page_of(head, page).count; at < count; ++at) {
        const int patch = page * kPageSize + at;
        key_scales_[first + at] = quantize(keys[patch] + head * dim_, dim_, &keys_[(first + at) * padded_dim_]);
        const float* value = values[patch] + head * dim_;
        for (int i = 0; i < dim_; ++i) by_dim[i * kPageSize + at] = quantized(value[i], inverses[i]);
    }
}

ImagePage ImageAttention::page_of(int head, int page) const {
    const size_t first = (size_t{1} * head * pages_ + page) * kPageSize;
    const int count = std::min(kPageSize, patches_ - page * kPageSize);
    return {&keys_[first * padded_dim_], &key_scales_[first], &values_[first * padded_dim_], count};
}

void ImageAttention::attend(Context& context, Rows<const float> queries, float scale, Rows<float> out) const {
    require(queries.cols == heads_ * dim_ && out.has_shape(queries.rows, queries.cols),
            "the queries do not fit the keys");
    require(scale > 0, "the attention scale must be positive");
    const int64_t blocks = ceil_div(queries.rows, kQueriesPerTask);
    context.pool.label("image attention");
    context.pool.for_each(heads_ * blocks, [&](int64_t task) {
        const int first = task % blocks * kQueriesPerTask, count = std::min(kQueriesPerTask, queries.rows - first);
        attend_block(context.isa, {queries[first], count, queries.cols}, scale, task / blocks,
                     {out[first], count, out.cols});
    });
}

void ImageAttention::attend_block(const Isa& isa, Rows<const float> queries, float scale, int head,
                                  Rows<float> out) const {
    struct Group {
        int16_t values[kMaxImageHeadDim * kImageQueries];
        float scales[kImageQueries], tops[kImageQueries], totals[kImageQueries];
        float sums[kMaxImageHeadDim * kImageQueries];
    };
    thread_local Scratch scratch;
    const int group_count = ceil_div(queries.rows, kImageQueries);
    Group* groups = scratch.get<Group>(kGroupsPerTask);
    for (int number = 0; number < group_count; ++number) {
        groups[number] = {};
        std::fill_n(groups[number].tops, kImageQueries, -1e30f);
    }
    for (int row = 0; row < queries.rows; ++row) {
        Group& group = groups[row / kImageQueries];
        const int lane = row % kImageQueries;
        int16_t query[kMaxImageHeadDim] = {};
        group.scales[lane] = scale * quantize(queries[row] + head * dim_, dim_, query);
        for (int i = 0; i < dim_; i += 2) std::copy_n(query + i, 2, group.values + i * kImageQueries + 2 * lane);
    }
    for (int page = 0; page < pages_; ++page)
        for (Group* group = groups; group < groups + group_count; ++group)
            isa.attend_to_image_page({group->values, group->scales, group->tops, group->totals, group->sums},
                                     page_of(head, page), padded_dim_);
    for (int row = 0; row < queries.rows; ++row) {
        const Group& group = groups[row / kImageQueries];
        const int lane = row % kImageQueries;
        const float share = 1 / group.totals[lane];
        for (int i = 0; i < dim_; ++i)
            out[row][head * dim_ + i] = group.sums[i * kImageQueries + lane] * share * value_scales_[head * dim_ + i];
    }
}

}  // namespace hm
