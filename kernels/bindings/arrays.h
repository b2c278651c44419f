// NumPy arrays as the ops' operands. Every array argument is marked noconvert: nanobind would otherwise copy one of the
// wrong type or stride without a word, and writes to it would vanish.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include <climits>
#include <optional>

#include "ops/context.h"

namespace hm {

namespace nb = nanobind;

template <class T>
using Array1 = nb::ndarray<nb::numpy, T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array2 = nb::ndarray<nb::numpy, T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

inline auto array(const char* name) { return nb::arg(name).noconvert(); }

template <class T>
Rows<T> rows(const Array2<T>& values) {
    require(values.shape(0) <= INT_MAX && values.shape(1) <= INT_MAX, "an array is too large");
    return {values.data(), static_cast<int>(values.shape(0)), static_cast<int>(values.shape(1))};
}

template <class... Traits>
auto* exactly(const nb::ndarray<Traits...>& values, size_t count) {
    require(values.size() == count, "an array has the wrong length");
    return values.data();
}

template <class Array>
auto* exactly(const std::optional<Array>& values, size_t count) {
    return values ? exactly(*values, count) : nullptr;
}

// Runs the work on the kernels' threads, and lets other Python threads run meanwhile.
template <class Work>
auto leased(Context& context, Work work) {
    nb::gil_scoped_release release;
    Pool::Lease lease(context.pool);
    return work();
}

void bind_conversions(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_handoff(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace hm
