// The functions that convert weights on their caller's thread. They let go of the GIL, so that many can run at once.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "ops/matrix.h"
#include "ops/repack.h"

namespace hm {
namespace {

std::vector<int> codebook_from_gguf(const char* type, size_t, const std::vector<int>&) {
    const nb::object kind = nb::module_::import_("gguf.quants").attr(type);
    kind.attr("init_grid")();
    return nb::cast<std::vector<int>>(kind.attr("grid").attr("astype")("int32").attr("ravel")().attr("tolist")());
}

}  // namespace

void bind_conversions(nb::module_& module) {
    fill_codebooks(codebook_from_gguf);

    module.def("codebook", [](const std::string& type) { return codewords_of(format_named(type).type); });

    using In = Array2<const uint8_t>;
    const nb::call_guard<nb::gil_scoped_release> without_gil;
    nb::enum_<Packing>(module, "Packing")
        .value("ALONG_ROWS", Packing::kAlongRows)
        .value("ROW_PAIRS", Packing::kRowPairs)
        .value("GPTQ_4", Packing::kGptq4)
        .value("GPTQ_8", Packing::kGptq8)
        .value("AWQ", Packing::kAwq);
    module.def(
        "dequantize",
        [](const std::string& type, const In& blocks, const Array2<float>& out) {
            dequantize_rows(format_named(type), rows(blocks), rows(out));
        },
        nb::arg("type"), array("blocks"), array("out"), without_gil);
    module.def(
        "unpack_levels",
        [](Packing packing, const In& packed, const Array2<uint8_t>& levels) {
            unpack_levels(packing, rows(packed), rows(levels));
        },
        nb::arg("packing"), array("packed"), array("levels"), without_gil);
    module.def(
        "pack_blocks",
        [](const std::string& type, const In& headers, const In& levels, uint8_t flip, const Array2<uint8_t>& out) {
            pack_blocks(format_named(type), rows(headers), rows(levels), flip, rows(out));
        },
        nb::arg("type"), array("headers"), array("levels"), nb::arg("flip"), array("out"), without_gil);
    module.def(
        "widen_fp8",
        [](const In& weights, const Array2<const float>& scales, int width, const Array2<uint16_t>& out) {
            widen_fp8(rows(weights), rows(scales), width, rows(out));
        },
        array("weights"), array("scales"), nb::arg("width"), array("out"), without_gil);
}

}  // namespace hm
