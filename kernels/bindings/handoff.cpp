// What an accelerator's runtime needs of us: the addresses of two callbacks and of their arguments.
#include "ops/handoff.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "runtime/callbacks.h"

namespace hm {

void bind_handoff(nb::module_& module) {
    using Address = uintptr_t;
    nb::class_<Handoff::Status>(module, "HandoffStatus")
        .def_ro("error", &Handoff::Status::error)
        .def_ro("collected", &Handoff::Status::collected)
        .def_ro("working_seconds", &Handoff::Status::working_seconds)
        .def_ro("waiting_seconds", &Handoff::Status::waiting_seconds);
    nb::class_<Handoff>(module, "Handoff")
        .def(
            "__init__",
            [](Handoff* self, Context* context, double seconds) { new (self) Handoff(context->pool, seconds); },
            nb::arg("context"), nb::arg("timeout_seconds"), nb::keep_alive<1, 2>())
        .def("status", &Handoff::status)
        .def("watch", &Handoff::watch, nb::arg("jobs"))
        .def_prop_ro("wait_call",
                     [](Handoff& self) { return nb::make_tuple(Address(&Handoff::wait), Address(&self)); });
    nb::class_<Handoff::Job>(module, "HandoffJob")
        .def(
            "__init__",
            [](Handoff::Job* self, Handoff* handoff, Graph* graph, Address flags) {
                new (self) Handoff::Job{handoff, graph, reinterpret_cast<Handoff::Flags*>(flags)};
            },
            nb::arg("handoff"), nb::arg("graph"), nb::arg("flags") = 0, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
        .def_prop_ro("submit_call",
                     [](Handoff::Job& self) { return nb::make_tuple(Address(&Handoff::submit), Address(&self)); });
    nb::class_<CallbackThread>(module, "CallbackThread")
        .def(
            "__init__",
            [](CallbackThread* self, Address set_context, Address context, Address process) {
                new (self) CallbackThread(CallbackThread::SetContext(set_context), reinterpret_cast<void*>(context),
                                          CallbackThread::Process(process));
            },
            nb::arg("set_context"), nb::arg("context"), nb::arg("process"))
        .def_prop_ro("id", &CallbackThread::id);
}

}  // namespace hm
