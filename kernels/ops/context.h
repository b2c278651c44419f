// What every op runs with, and the shape in which it takes its operands.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "isa/isa.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace hm {

// The most scratch, for each thread, that grows with the threads and not with a step's tokens. `plan` counts it.
constexpr size_t kThreadScratchBytes = 10 << 20;

// Hold a Pool::Lease around any use: it is what keeps two callers out of the scratch space.
struct Context {
    Context(const std::vector<Node>& nodes, const Isa& chosen) : pool(nodes), isa(chosen) {
        for (const Node& node : nodes) {
            arenas.emplace_back(node.memory);
            node_floats.emplace_back(node.memory);
        }
    }

    Pool pool;
    const Isa& isa;
    std::vector<Arena> arenas;  // one a node
    Scratch encoded[3], floats;
    std::vector<Scratch> node_floats;  // one a node
};

// A contiguous row-major array that somebody else owns.
template <class T>
struct Rows {
    T* data;
    int rows, cols;

    T* operator[](int64_t row) const { return data + row * cols; }
    operator Rows<const T>() const { return {data, rows, cols}; }
    bool has_shape(int expected_rows, int expected_cols) const {
        return rows == expected_rows && cols == expected_cols;
    }
};

inline void require(bool holds, const char* complaint) {
    if (!holds) throw std::invalid_argument(complaint);
}

// Runs work(row) for each row, in tasks large enough to be worth handing to another core. So a decode step does its
// small ops on the calling thread, with no barrier.
template <class Work>
void for_each_row(Context& context, int64_t rows, int64_t values_per_row, const Work& work) {
    constexpr int64_t kValuesPerTask = 16 << 10;
    const int64_t per_task = ceil_div(kValuesPerTask, std::max<int64_t>(values_per_row, 1));
    context.pool.for_each(ceil_div(rows, per_task), [&](int64_t task) {
        for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) work(row);
    });
}

}  // namespace hm
