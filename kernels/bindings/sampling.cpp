// Sampling and log-probabilities for all of a step's rows at once, with a task for each.
#include "ops/sampling.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"

namespace hm {
namespace {

using Logits = Array1<const float>;

// One row runs on the calling thread, which then need not move to the pool's first core.
template <class Work>
void for_each_of(Context& context, size_t rows, const Work& work) {
    nb::gil_scoped_release release;
    if (rows == 0) return;
    if (rows == 1) return work(0);
    Pool::Lease lease(context.pool);
    context.pool.label("sampling");
    context.pool.for_each(rows, work);
}

}  // namespace

void bind_sampling(nb::module_& module) {
    nb::class_<SamplingRule>(module, "SamplingRule")
        .def(nb::init<float, int, float, float, float, float, float>(), nb::arg("temperature"), nb::arg("top_k"),
             nb::arg("top_p"), nb::arg("min_p"), nb::arg("repetition_penalty"), nb::arg("presence_penalty"),
             nb::arg("frequency_penalty"));
    nb::class_<Sampler>(module, "Sampler")
        .def(nb::init<SamplingRule, uint64_t, std::vector<int>, std::vector<std::pair<int, float>>>(), nb::arg("rule"),
             nb::arg("seed"), nb::arg("prompt"), nb::arg("biases"));
    module.attr("NOT_FINITE") = Sampler::kNotFinite;
    module.attr("NONE_ALLOWED") = Sampler::kNoneAllowed;

    using Draw = std::tuple<Sampler*, Logits, std::optional<Array1<const uint8_t>>, std::vector<int>>;
    module.def(
        "sample",
        [](Context& context, const std::vector<Draw>& draws) {
            std::vector<int> tokens(draws.size());
            for_each_of(context, draws.size(), [&](int64_t row) {
                const auto& [sampler, logits, mask, banned] = draws[row];
                const Allowed allowed{mask ? mask->data() : nullptr, mask ? mask->size() : 0, banned};
                tokens[row] = sampler->sample(context.isa, logits.data(), logits.size(), allowed);
            });
            return tokens;
        },
        nb::arg("context"), nb::arg("draws"));
    module.def(
        "logprobs",
        [](Context& context, const std::vector<std::tuple<Logits, int, int>>& questions) {
            std::vector<std::tuple<float, int, std::vector<std::pair<int, float>>>> answers(questions.size());
            for_each_of(context, questions.size(), [&](int64_t row) {
                const auto& [logits, token, alternatives] = questions[row];
                const Logprobs own = logprobs_of(context.isa, logits.data(), logits.size(), token, alternatives);
                answers[row] = {own.chosen, own.rank, own.top};
            });
            return answers;
        },
        nb::arg("context"), nb::arg("questions"));
}

}  // namespace hm
