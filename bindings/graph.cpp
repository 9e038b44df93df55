// Binds the graph of a step, and the searches for the origin and the sample.
#include "firstfault/graph.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "firstfault/experiments.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {

void bind_graph(nb::module_& module) {
  nb::enum_<Source>(module, "Source")
      .value("batch", Source::batch)
      .value("tensor", Source::tensor)
      .value("parameter", Source::parameter)
      .value("buffer", Source::buffer);
  nb::class_<Value>(module, "Value")
      .def_ro("stats", &Value::stats)
      .def_ro("producer", &Value::producer)
      .def_ro("mask", &Value::mask)
      .def_ro("masked_by", &Value::masked_by);
  nb::class_<Trace>(module, "Trace")
      .def_ro("origin", &Trace::origin)
      .def_ro("path", &Trace::path)
      .def_ro("hidden_by", &Trace::hidden_by);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("add_source", &Graph::add_source)
      .def(
          "add_op",
          [](Graph& graph, const std::vector<ValueId>& inputs, const std::vector<Stats>& outputs, bool backward,
             bool keeps_masks, bool writes_infinity, bool selects, bool scratch_outputs, OpId forward) {
            return graph.add_op({backward, keeps_masks, writes_infinity, selects, scratch_outputs, forward}, inputs,
                                outputs);
          },
          "inputs"_a, "outputs"_a, nb::kw_only(), "backward"_a = false, "keeps_masks"_a = false,
          "writes_infinity"_a = false, "selects"_a = false, "scratch_outputs"_a = false, "forward"_a = -1)
      .def("value", &Graph::value, nb::rv_policy::copy)
      .def("first_output", &Graph::first_output)
      .def("is_origin", &Graph::is_origin)
      .def("last_read", &Graph::last_read)
      .def("trace", &Graph::trace);

  nb::class_<Isolated>(module, "Isolated")
      .def_ro("origin", &Isolated::origin)
      .def_ro("benign", &Isolated::benign)
      .def_ro("confirmed", &Isolated::confirmed);
  module.def("isolate_origin", &isolate_origin,
             nb::sig("def isolate_origin(first: int, trial: Callable[[list[int]], int | None], /) -> Isolated"));
  module.def(
      "find_bad_samples",
      [](int count, int spare, const std::vector<int>& hints,
         const std::function<std::optional<bool>(const std::vector<int>&)>& faulty, bool fails_alone) {
        const BatchSearch search{.count = count, .spare = spare, .hints = hints, .fails_alone = fails_alone};
        return find_bad_samples(search, [&](const std::vector<int>& rows) {
          const std::optional<bool> answer = faulty(rows);
          if (!answer) return Outcome::unknown;
          return *answer ? Outcome::faulty : Outcome::healthy;
        });
      },
      "count"_a, "spare"_a, "hints"_a, "faulty"_a, "fails_alone"_a = false,
      nb::sig("def find_bad_samples(count: int, spare: int, hints: list[int], faulty: Callable[[list[int]], bool | "
              "None], fails_alone: bool = False) -> list[int]"));
}

}  // namespace firstfault::python
