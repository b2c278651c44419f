// A vision encoder's attention, in which each of an image's patches sees all of them. It is most of the work on a large
// image. Queries, keys, values and weights are rounded to 13 bits, which is finer than the bfloat16 of the makers'
// code.
#pragma once

#include <vector>

#include "ops/context.h"

namespace hm {

// One layer's keys and values, in pages. A query's result does not depend on the others in its call, or on the threads.
class ImageAttention {
public:
    // `keys` and `values` are [patches, heads * dim].
    ImageAttention(Context& context, Rows<const float> keys, Rows<const float> values, int heads);

    // For any of the patches, so that the caller can pause between calls. Both arrays are [queries, heads * dim].
    void attend(Context& context, Rows<const float> queries, float scale, Rows<float> out) const;

private:
    void pack_page(Rows<const float> keys, Rows<const float> values, int head, int page);
    void attend_block(const Isa& isa, Rows<const float> queries, float scale, int head, Rows<float> out) const;
    ImagePage page_of(int head, int page) const;

    const int patches_, heads_, dim_;
    const int padded_dim_, pages_;
    std::vector<int16_t> keys_, values_;  // [heads, pages, ...], with each page as `ImagePage` has it
    std::vector<float> key_scales_;       // [heads, pages * kPageSize]
    std::vector<float> value_scales_;     // [heads * dim]
};

}  // namespace hm
