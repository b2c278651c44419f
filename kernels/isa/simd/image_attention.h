// A vision encoder's attention, in 16-bit integers, whose products run at up to twice the rate of floats'. A lane is
// one query, so the softmax needs no sum across lanes.
#pragma once

#include "isa/simd/rowwise.h"

namespace hm {
namespace {

// The block of sums that stays in registers: so many rows, by so many vectors of queries.
constexpr int kBlockVectors = kRegisters >= 32 ? 3 : 2, kBlockRowCount = kRegisters >= 32 ? 8 : 4;

// Calls use(row, vector, sums) with the dot products of each of `count` rows and a block's queries. `columns` is
// [pairs, kImageQueries, 2], and `rows` is [count, pairs, 2].
template <class Use>
HM_INLINE void multiply_pairs(const int16_t* columns, const int16_t* rows, int count, int pairs, const Use& use) {
    for (int first = 0; first < count; first += kBlockRowCount) {
        Ints sums[kBlockRowCount][kBlockVectors] = {};
        const int16_t* block = rows + 2 * first * pairs;
        HM_LOOP
        for (int pair = 0; pair < pairs; ++pair) {
            Ints lanes[kBlockVectors];
            HM_UNROLL
            for (int v = 0; v < kBlockVectors; ++v)
                lanes[v] = as_pairs(load<Shorts>(columns + 2 * (pair * kImageQueries + v * kLanes)));
            HM_UNROLL
            for (int r = 0; r < kBlockRowCount; ++r) {
                HM_UNROLL
                for (int v = 0; v < kBlockVectors; ++v)
                    sums[r][v] = add_pairs(sums[r][v], lanes[v], block + 2 * (r * pairs + pair));
            }
        }
        HM_UNROLL
        for (int r = 0; r < kBlockRowCount; ++r) {
            HM_UNROLL
            for (int v = 0; v < kBlockVectors; ++v) use(first + r, v, sums[r][v]);
        }
    }
}

void attend_to_image_page(const ImageQueries& queries, const ImagePage& page, int dim) {
    constexpr float kRounding = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    alignas(64) int16_t weights[kPageSize * kImageQueries];
    for (int first = 0; first < kImageQueries; first += kBlockVectors * kLanes) {
        Floats scores[kPageSize][kBlockVectors], keep[kBlockVectors], share[kBlockVectors];
        multiply_pairs(queries.values + 2 * first, page.keys, kPageSize, dim / 2,
                       [&](int key, int v, Ints sums)
                           HM_LAMBDA { scores[key][v] = to_floats(sums) * page.key_scales[key]; });
        for (int v = 0; v < kBlockVectors; ++v) {
            const int at = first + v * kLanes;
            const Floats scale = load<Floats>(queries.scales + at);
            Floats largest = scores[0][v];
            for (int key = 1; key < page.count; ++key) largest = scores[key][v] > largest ? scores[key][v] : largest;

            const auto weight = [&](int key) HM_LAMBDA {
                if (key >= page.count) return Words{};
                const Floats fraction = exp((scores[key][v] - largest) * scale);
                return Words(fma(fraction, all(kImageWeightOne), all(kRounding))) & 0xffff;
            };
            Words total{};
            for (int key = 0; key < kPageSize; key += 2) {
                const Words even = weight(key), odd = weight(key + 1);
                store(weights + key * kImageQueries + 2 * at, even | odd << 16);
                total += even + odd;
            }

            // Online softmax: the page and all before it are scaled to the larger of their maxima.
            const Floats page_top = largest * scale, old_top = load<Floats>(queries.tops + at);
            const Floats top = page_top > old_top ? page_top : old_top;
            keep[v] = exp(old_top - top);
            share[v] = exp(page_top - top);
            store(queries.tops + at, top);
            store(queries.totals + at,
                  fma(to_floats(Ints(total)), share[v], load<Floats>(queries.totals + at) * keep[v]));
        }
        multiply_pairs(weights + 2 * first, page.values, dim, kPageSize / 2, [&](int row, int v, Ints sums) HM_LAMBDA {
            float* at = queries.sums + row * kImageQueries + first + v * kLanes;
            store(at, fma(to_floats(sums), share[v], load<Floats>(at) * keep[v]));
        });
    }
}

}  // namespace
}  // namespace hm
