#include "history.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <utility>
#include <vector>

#include "message.h"
#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

InputShape shape_of(nb::handle shape) {
  if (shape.is_none()) return {};
  if (PyLong_Check(shape.ptr())) return {.id = PyLong_AsUnsignedLongLongMask(shape.ptr())};
  std::vector<std::int64_t> sizes;
  for (const nb::handle size : shape) sizes.push_back(nb::cast<std::int64_t>(size));
  return sizes.empty() ? InputShape{} : InputShape::of(sizes);
}

bool add(StepHistory& self, std::int64_t step, double loss, double rate, double scale, nb::handle shape,
         const nb::bytes& norms) {
  if (norms.size() % sizeof(double) != 0) throw nb::value_error("norms must hold float64 values");
  std::vector<double> values(norms.size() / sizeof(double));
  if (!values.empty()) std::memcpy(values.data(), norms.data(), norms.size());
  return self.add({step, loss, rate, scale, shape_of(shape)}, values);
}

std::optional<Divergence> diverged(StepHistory& self, const nb::list& names) {
  std::vector<std::string> spelled;
  for (const nb::handle name : names) spelled.push_back(utf8(nb::str(name)));
  return self.history.diverged(spelled, !std::exchange(self.warning_due, false));
}

std::optional<std::string> change_of(const Divergence& found) {
  switch (found.change) {
    case Change::learning_rate: return "learning rate";
    case Change::input_scale: return "input scale";
    case Change::input_shape: return "input shape";
    default: return std::nullopt;
  }
}

}  // namespace

void bind_history(nb::module_& module) {
  nb::class_<Divergence>(module, "Divergence")
      .def_ro("onset", &Divergence::onset)
      .def_ro("steps", &Divergence::steps)
      .def_ro("growth", &Divergence::growth)
      .def_prop_ro(
          "layer",
          [](const Divergence& found) { return found.layer.empty() ? std::nullopt : std::optional(found.layer); })
      .def_prop_ro("change", &change_of)
      .def_ro("message", &Divergence::message)
      .def_prop_ro("code", [](const Divergence& found) { return nb::getattr(to_python(found.message), "code"); })
      .def_prop_ro("cause", [](const Divergence& found) { return nb::getattr(to_python(found.message), "cause"); })
      .def_prop_ro("fix", [](const Divergence& found) { return nb::getattr(to_python(found.message), "fix"); });
  nb::class_<StepHistory>(module, "History")
      .def(nb::init<>())
      .def("add", &add, "step"_a, "loss"_a, "lr"_a, "input_scale"_a, "input_shape"_a.none(), "norms"_a,
           nb::sig("def add(self, step: int, loss: float, lr: float, input_scale: float, input_shape: tuple[int, ...] "
                   "| int | None, norms: bytes) -> bool"))
      .def("attach",
           [](StepHistory& self, nb::pointer_and_handle<SeriesWriter> series) { self.series = nb::borrow(series.h); })
      .def("weigh", [](StepHistory& self, const std::vector<double>& norms) { self.weigh(norms); })
      .def_ro("steps", &StepHistory::steps)
      .def_prop_ro("sweeps", [](const StepHistory& self) { return self.history.sweeps(); })
      .def_ro("weights_norm", &StepHistory::weights_norm)
      .def("diverged", &diverged, "names"_a, nb::sig("def diverged(self, names: list[str]) -> Divergence | None"));
}

}  // namespace firstfault::python
