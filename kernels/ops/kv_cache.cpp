#include "ops/kv_cache.h"

#include <cstring>
#include <numeric>

namespace hm {

KvCache::KvCache(Context& context, int page_count, int head_count, int key_size, int value_size, bool latent,
                 int group_size, int bits)
    : pages(page_count),
      heads(head_count),
      key_dim(key_size),
      value_dim(value_size),
      group(group_size),
      page_rows(kPageSize / std::max(group, 1)),
      level_bytes(bits / 8),
      is_latent(latent),
      widths(latent ? std::array{value_size, key_size - value_size} : std::array{key_size, value_size}),
      kernels(bits == 8 ? context.isa.attention_8 : context.isa.attention_16),
      isa_(context.isa) {
    require(pages > 0 && heads > 0, "a KV cache cannot be empty");
    require(key_dim % kTileRows == 0 && value_dim % kTileRows == 0 && 0 <= value_dim && value_dim <= key_dim &&
                0 < key_dim && key_dim <= kMaxHeadDim,
            "a head's size must be a multiple of 16, up to 1024");
    require(page_rows * group == kPageSize, "the groups do not fit a page");
    require(bits == 16 || bits == 8, "a cache has 16 bits or 8");
    require(value_dim > 0 || (!is_latent && bits == 16), "a cache without values is plain, and has 16 bits");
    for (int part = 0, widest = kPieceBytes / level_bytes; part < key_parts(); ++part)
        for (int first = 0; first < widths[part]; first += widest)
            key_pieces.push_back({part, first, std::min(widest, widths[part] - first)});
    const int64_t stripes = stripe(pages - 1, heads - 1) + 1;
    const size_t shard_bytes = ceil_div(stripes, context.pool.nodes()) * kStripePages * head_bytes() + kCacheLine;
    for (const Arena& arena : context.arenas) shards_.push_back(map_huge_pages(shard_bytes, arena.node()));
    context.pool.for_each_on_nodes(
        [&](int) { return ceil_div(shard_bytes, kHugePage); },
        [&](int node, int64_t piece) { touch_piece(shards_[node].get(), shard_bytes, piece); });
}

void KvCache::turn(int part, float* x, int count) const {
    if (level_bytes == 1) isa_.hadamard(x, count, std::gcd(widths[part], kLargestHadamard));
}

void KvCache::round_query(const float* query, KeyPiece piece, RoundedRow& out) const {
    const float* own = query + piece.part * widths[0] + piece.first;
    if (level_bytes == 2) return kernels.round_query(own, piece.width, out);
    alignas(64) float turned[kPieceBytes];
    std::copy_n(own, piece.width, turned);
    turn(piece.part, turned, piece.width);
    kernels.round_query(turned, piece.width, out);
}

void KvCache::find_rows(const int32_t* table, const int32_t* chosen, int first_row, int head, int part,
                        CacheRows& out) const {
    const size_t row_stride = level_bytes * widths[part];
    out.width = widths[part];
    std::fill_n(out.units, kPageSize, 0.f);
    for (int at = out.first, run; at < out.stop; at += run) {
        const int row = chosen ? chosen[first_row + at] : first_row + at;
        const int page = table[row / page_rows], offset = row % page_rows;
        run = chosen ? 1 : std::min(out.stop - at, page_rows - offset);
        const uint8_t* first = levels(page, head, part, offset);
        for (int i = 0; i < run; ++i) out.levels[at + i] = first + i * row_stride;
        std::copy_n(units(page, head, part) + offset, run, out.units + at);
    }
    std::fill(out.levels + out.stop, out.levels + round_up(out.stop, kTileRows), out.levels[out.first]);
}

void KvCache::read_page(int page, uint8_t* out) const {
    require(0 <= page && page < pages, "a page is out of range");
    for (int head = 0; head < heads; ++head) std::memcpy(out + head * head_bytes(), start(page, head), head_bytes());
}

void KvCache::write_page(int page, const uint8_t* data) const {
    require(0 <= page && page < pages, "a page is out of range");
    for (int head = 0; head < heads; ++head) std::memcpy(start(page, head), data + head * head_bytes(), head_bytes());
}

void write_kv(Context& context, const KvCache& cache, Rows<const float> keys, Rows<const float> values,
              const int32_t* slots) {
    const int key_dim = cache.key_dim, value_dim = cache.is_latent ? 0 : cache.value_dim;
    require(keys.cols == cache.heads * key_dim && (!value_dim || values.has_shape(keys.rows, cache.heads * value_dim)),
            "keys and values do not fit the cache");
    for_each_row(context, keys.rows, keys.cols, [&](int64_t t) {
        const int page = slots[t] / kPageSize, row = slots[t] % kPageSize / cache.group;
        require(slots[t] >= 0 && page < cache.pages, "a slot is out of range");
        if ((slots[t] + 1) % cache.group) return;
        for (int head = 0; head < cache.heads; ++head)
            for (int part = 0; part < cache.parts(); ++part) {
                const int width = cache.widths[part];
                const bool is_key = part < cache.key_parts();
                alignas(64) float own[kMaxHeadDim];
                std::copy_n(is_key ? keys[t] + head * key_dim + part * cache.widths[0] : values[t] + head * value_dim,
                            width, own);
                cache.turn(part, own, width);
                cache.units(page, head, part)[row] =
                    cache.kernels.store_row(own, width, cache.levels(page, head, part, row));
            }
    });
}

}  // namespace hm
