#include "ops/pooling.h"

#include "ops/scalars.h"

namespace hm {

void pool_groups(Context& context, const KvCache& cache, const Sequences& sequences, int group,
                 Rows<const float> biases, Rows<float> out) {
    const int span = biases.data ? biases.rows : group, width = out.cols;
    require(0 < group && span <= kPageSize && (span == group || span == 2 * group) && width % kTileRows == 0,
            "the groups' sizes are not supported");
    require(cache.value_dim == 0 && cache.group == 1 && cache.heads == (biases.data ? 2 : 1) &&
                cache.key_dim == span / group * width && (!biases.data || biases.cols == width),
            "the pooled rows do not fit the cache");
    const std::vector<Sequence> all = checked(sequences, out.rows, cache);
    std::vector<std::pair<const Sequence*, int>> ends;  // the tokens that end a group
    for (const Sequence& each : all)
        for (int token = 0; token < each.tokens; ++token)
            if ((each.position(token) + 1) % group == 0) ends.emplace_back(&each, token);
    for_each_row(context, out.rows, width, [&](int64_t t) { std::fill_n(out[t], width, 0.f); });

    for_each_row(context, ends.size() * width, 16 * span, [&](int64_t task) {
        const auto [sequence, token] = ends[task / width];
        const int column = task % width, start = sequence->position(token) + 1 - span;
        const int first = start < 0 ? group : 0;
        const auto stored = [&, pages = sequence->pages](int head, int i) {
            const int page = pages[(start + i) / kPageSize], row = (start + i) % kPageSize;
            const auto* levels = reinterpret_cast<const int16_t*>(cache.levels(page, head, 0, row));
            return levels[i / group * width + column] * cache.units(page, head, 0)[row];
        };
        float weights[kPageSize];
        for (int i = first; i < span; ++i) weights[i] = biases.data ? stored(1, i) + biases[i][column] : 1.f / span;
        if (biases.data) softmax(weights + first, span - first, weights + first);
        float sum = 0;
        for (int i = first; i < span; ++i) sum += weights[i] * stored(0, i);
        out[sequence->start + token][column] = sum;
    });
}

}  // namespace hm
