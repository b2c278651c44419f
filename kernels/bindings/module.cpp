// hetero_moe._kernels: the context, weights and caches. The ops are in graph.cpp.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "isa/select.h"
#include "ops/attention.h"
#include "ops/ceilings.h"
#include "ops/export.h"
#include "ops/image_attention.h"
#include "ops/recurrent.h"
#include "ops/route.h"
#include "ops/shared_file.h"

using namespace hm;

NB_MODULE(_kernels, module) {
    nb::set_leak_warnings(false);  // a traceback that outlives the interpreter's modules is not a leak
    module.attr("PAGE_SIZE") = kPageSize;
    module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
    module.attr("MAX_IMAGE_HEAD_DIM") = kMaxImageHeadDim;
    module.attr("MAX_DRAFTS") = kMaxDrafts;
    module.attr("MAX_TAPS") = kMaxTaps;
    module.attr("THREAD_SCRATCH_BYTES") = kThreadScratchBytes;
    module.attr("LAYOUT_VERSION") = kLayoutVersion;
    module.def("supported_isas", [] {
        std::vector<std::string> names;
        for (const Isa* isa : supported_isas()) names.push_back(isa->name);
        return names;
    });

    module.def("binding_error", binding_error, nb::arg("node"));

    nb::class_<TracedJob>(module, "TracedJob")
        .def_ro("label", &TracedJob::label)
        .def_ro("read_bytes", &TracedJob::read_bytes)
        .def_ro("serial_seconds", &TracedJob::serial_seconds)
        .def_ro("seconds", &TracedJob::seconds);
    nb::class_<Context>(module, "Context")
        .def(
            "__init__",
            [](Context* self, const std::vector<std::pair<int, std::vector<int>>>& plan, const std::string& name) {
                const Isa& isa = isa_named(name);
                for (int tokens : {1, 13}) check_against_scalar(isa, 512, tokens, tokens);
                std::vector<Node> nodes;
                for (const auto& [memory, cpus] : plan) nodes.push_back({memory, cpus});
                new (self) Context(nodes, isa);
            },
            nb::arg("nodes"), nb::arg("isa"))
        .def_prop_ro("isa", [](const Context& self) { return self.isa.name; })
        .def_prop_ro("nodes", [](const Context& self) { return self.pool.nodes(); })
        .def_prop_ro("bound_nodes",
                     [](const Context& self) {
                         std::vector<int> nodes;
                         for (const Arena& arena : self.arenas) nodes.push_back(arena.node());
                         return nodes;
                     })
        .def_prop_ro("tasks", [](const Context& self) { return self.pool.tasks(); })
        .def_prop_ro("shared_scratch_bytes",
                     [](const Context& self) {
                         size_t bytes = 0;
                         for (const Scratch& each : self.encoded) bytes += each.most_used();
                         for (const Scratch& each : self.node_floats) bytes += each.most_used();
                         return bytes + self.floats.most_used();
                     })
        .def("restart_trace",
             [](Context& self) {
                 self.pool.label("");
                 nb::object jobs = nb::cast(self.pool.trace ? self.pool.trace->jobs : std::vector<TracedJob>{});
                 self.pool.trace.emplace();  // its clock starts now
                 return jobs;
             })
        .def(
            "make_resident",
            [](Context& self, Array1<uint8_t> zeros) {
                const auto touch = [&](int64_t piece) { touch_piece(zeros.data(), zeros.size(), piece); };
                leased(self, [&] { self.pool.for_each(ceil_div(zeros.size(), kHugePage), touch); });
            },
            array("zeros"))
        .def_prop_ro("threads", [](const Context& self) { return self.pool.threads(); })
        .def(
            "quantize",
            [](Context& self, const std::string& type, const std::string& floats, Array2<const uint8_t> source,
               Array2<uint8_t> out) {
                leased(self,
                       [&] { quantize_rows(self, format_named(type), format_named(floats), rows(source), rows(out)); });
            },
            nb::arg("type"), nb::arg("source_type"), array("source"), array("out"))
        .def("int8_rate", [](Context& self) { return leased(self, [&] { return int8_rate(self); }); });

    nb::class_<BandwidthProbe>(module, "BandwidthProbe")
        .def(
            "__init__",
            [](BandwidthProbe* self, Context& context, size_t bytes) {
                leased(context, [&] { new (self) BandwidthProbe(context, bytes); });
            },
            nb::arg("context"), nb::arg("buffer_bytes"))
        .def(
            "measure",
            [](const BandwidthProbe& self, Context& context) {
                return leased(context, [&] { return self.measure(context); });
            },
            nb::arg("context"));

    nb::class_<SharedFile>(module, "SharedFile")
        .def(nb::init<const Context&, int, const std::vector<size_t>&, size_t, bool>(), nb::arg("context"),
             nb::arg("file"), nb::arg("sizes"), nb::arg("page_bytes"), nb::arg("writes"))
        .def(
            "take_huge_pages",
            [](SharedFile& self, Context& context) {
                return leased(context, [&] { return self.take_huge_pages(context); });
            },
            nb::arg("context"));

    nb::class_<Matrix>(module, "Matrix")
        .def(
            "__init__",
            [](Matrix* self, Context& context, const std::string& type, int count, int height, int width,
               SharedFile* file) {
                const auto arenas = file ? &file->arenas : nullptr;
                leased(context, [&] { new (self) Matrix(context, format_named(type), count, height, width, arenas); });
            },
            nb::arg("context"), nb::arg("type"), nb::arg("count"), nb::arg("rows"), nb::arg("cols"),
            nb::arg("file") = nb::none())
        .def_static(
            "bytes_by_node",
            [](const Context& context, const std::string& type, int count, int height, int width) {
                return Matrix::bytes_by_node(context, format_named(type), count, height, width);
            },
            nb::arg("context"), nb::arg("type"), nb::arg("count"), nb::arg("rows"), nb::arg("cols"))
        .def_prop_ro("type", [](const Matrix& self) { return self.format.name; })
        .def(
            "copy_tiles",
            [](const Matrix& self, Context& context, int index, Array1<uint8_t> out) {
                leased(context, [&] { copy_tiles(context, self, index, exactly(out, self.bytes() / self.count)); });
            },
            nb::arg("context"), nb::arg("index"), array("out"))
        .def(
            "to_int8",
            [](const Matrix& self, Context& context, int index, Array2<int8_t> levels, Array1<float> scales) {
                leased(context, [&] { to_int8(context, self, index, rows(levels), exactly(scales, self.rows)); });
            },
            nb::arg("context"), nb::arg("index"), array("levels"), array("scales"))
        .def(
            "to_int4",
            [](const Matrix& self, Context& context, int index, bool is_bfloat, Array2<uint8_t> levels,
               Array2<uint16_t> scales, Array2<uint16_t> offsets) {
                leased(context,
                       [&] { to_int4(context, self, index, is_bfloat, rows(levels), rows(scales), rows(offsets)); });
            },
            nb::arg("context"), nb::arg("index"), nb::arg("is_bfloat"), array("levels"), array("scales"),
            array("offsets"))
        .def(
            "shard",
            [](const Matrix& self, int node) {
                require(0 <= node && node < self.nodes(), "there is no such node");
                const Range tiles = self.tiles_on(node);
                return Array2<uint8_t>(self.tile(node, 0, tiles.begin),
                                       {size_t{1} * self.count, tiles.size() * self.tile_bytes});
            },
            nb::arg("node"), nb::rv_policy::reference_internal)
        .def_ro("count", &Matrix::count)
        .def_ro("rows", &Matrix::rows)
        .def_ro("cols", &Matrix::cols)
        .def_prop_ro("nbytes", &Matrix::bytes)
        .def(
            "load_rows",
            [](Matrix& self, Context& context, int64_t first, Array2<const uint8_t> source) {
                leased(context, [&] { self.load_rows(context, first, rows(source)); });
            },
            nb::arg("context"), nb::arg("first"), array("source"))
        .def(
            "set_scales",
            [](Matrix& self, Array1<const float> scales, Array1<const int32_t> biases, float scale, float offset) {
                const size_t count = size_t{1} * self.count * self.rows;
                self.set_scales(exactly(scales, count), exactly(biases, count), {scale, offset});
            },
            array("scales"), array("biases"), nb::arg("input_scale"), nb::arg("input_offset"));

    nb::class_<ImageAttention>(module, "ImageAttention")
        .def(
            "__init__",
            [](ImageAttention* self, Context& context, Array2<const float> keys, Array2<const float> values,
               int heads) {
                leased(context, [&] { new (self) ImageAttention(context, rows(keys), rows(values), heads); });
            },
            nb::arg("context"), array("keys"), array("values"), nb::arg("heads"))
        .def(
            "attend",
            [](const ImageAttention& self, Context& context, Array2<const float> queries, float scale,
               Array2<float> out) { leased(context, [&] { self.attend(context, rows(queries), scale, rows(out)); }); },
            nb::arg("context"), array("queries"), nb::arg("scale"), array("out"));

    nb::class_<KvCache>(module, "KvCache")
        .def(
            "__init__",
            [](KvCache* self, Context& context, int pages, int heads, int key_dim, int value_dim, bool is_latent,
               int group, int bits) {
                leased(context,
                       [&] { new (self) KvCache(context, pages, heads, key_dim, value_dim, is_latent, group, bits); });
            },
            nb::arg("context"), nb::arg("pages"), nb::arg("heads"), nb::arg("key_dim"), nb::arg("value_dim"),
            nb::arg("is_latent"), nb::arg("group") = 1, nb::arg("bits") = 16)
        .def_prop_ro("page_bytes", &KvCache::page_bytes)
        .def(
            "read_page",
            [](const KvCache& self, int page, Array1<uint8_t> out) {
                self.read_page(page, exactly(out, self.page_bytes()));
            },
            nb::arg("page"), array("out"))
        .def(
            "write_page",
            [](const KvCache& self, int page, Array1<const uint8_t> data) {
                self.write_page(page, exactly(data, self.page_bytes()));
            },
            nb::arg("page"), array("data"));
    nb::enum_<Scoring>(module, "Scoring")
        .value("softmax", Scoring::softmax)
        .value("sigmoid", Scoring::sigmoid)
        .value("sqrtsoftplus", Scoring::sqrtsoftplus);
    nb::class_<RouteRule>(module, "RouteRule")
        .def(nb::init<Scoring, int, int, int, bool, float>(), nb::arg("scoring"), nb::arg("groups"),
             nb::arg("kept_groups"), nb::arg("group_votes"), nb::arg("normalize"), nb::arg("factor"));
    nb::class_<DeltaHeads>(module, "DeltaHeads")
        .def(nb::init<int, int, int, int, bool, bool, float>(), nb::arg("key_heads"), nb::arg("value_heads"),
             nb::arg("key_dim"), nb::arg("value_dim"), nb::arg("is_tiled"), nb::arg("decays_by_channel"),
             nb::arg("lower_bound"));
    bind_store(module);
    bind_conversions(module);
    bind_graph(module);
    bind_handoff(module);
    bind_sampling(module);
}
