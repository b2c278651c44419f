#include "ops/kv_cache.h"

#include <cstring>

namespace hm {

KvCache::KvCache(Context& context, int page_count, int head_count, int key_size, int value_size, bool latent,
                 int group_size)
    : pages(page_count),
      heads(head_count),
      key_dim(key_size),
      value_dim(value_size),
      group(group_size),
      page_rows(kPageSize / std::max(group, 1)),
      is_latent(latent) {
    require(pages > 0 && heads > 0, "a KV cache cannot be empty");
    require(key_dim % kTileRows == 0 && value_dim % kTileRows == 0 && 0 <= value_dim && value_dim <= key_dim &&
                0 < key_dim && key_dim <= kMaxHeadDim,
            "a head's size must be a multiple of 16, up to 1024");
    require(page_rows * group == kPageSize && (is_latent || page_rows % kTileRows == 0),
            "the groups do not fit a page");
    const int64_t stripes = stripe(pages - 1, heads - 1) + 1;
    const size_t shard_bytes = ceil_div(stripes, context.pool.nodes()) * kStripePages * head_bytes();
    for (const Arena& arena : context.arenas) shards_.push_back(map_huge_pages(shard_bytes, arena.node()));
    context.pool.for_each_on_nodes(
        [&](int) { return ceil_div(shard_bytes, kHugePage); },
        [&](int node, int64_t piece) { touch_piece(shards_[node].get(), shard_bytes, piece); });
}

void KvCache::read_page(int page, uint8_t* out) const {
    require(0 <= page && page < pages, "a page is out of range");
    for (int head = 0; head < heads; ++head) std::memcpy(out + head * head_bytes(), keys(page, head), head_bytes());
}

void KvCache::write_page(int page, const uint8_t* data) const {
    require(0 <= page && page < pages, "a page is out of range");
    for (int head = 0; head < heads; ++head) std::memcpy(keys(page, head), data + head * head_bytes(), head_bytes());
}

void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots) {
    if (cache.is_latent) values = keys;
    const int key_dim = cache.key_dim, value_dim = cache.stored_value_dim();
    require(keys.cols == cache.heads * key_dim && (!value_dim || values.has_shape(keys.rows, cache.heads * value_dim)),
            "keys and values do not fit the cache");
    for_each_row(context, keys.rows, keys.cols, [&](int64_t t) {
        const int page = slots[t] / kPageSize, row = slots[t] % kPageSize / cache.group;
        require(slots[t] >= 0 && page < cache.pages, "a slot is out of range");
        if ((slots[t] + 1) % cache.group) return;
        for (int head = 0; head < cache.heads; ++head) {
            for (int i = 0; i < value_dim; i += kTileRows)
                context.isa.to_halves(values[t] + head * value_dim + i, kTileRows,
                                      cache.value(page, head, row) + i * cache.page_rows);
            if (cache.is_latent) continue;
            Half key[kMaxHeadDim];
            context.isa.to_halves(keys[t] + head * key_dim, key_dim, key);
            Half* lane = cache.key(page, head, row);
            for (int i = 0; i < key_dim; ++i) lane[i * kTileRows] = key[i];
        }
    });
}

}  // namespace hm
