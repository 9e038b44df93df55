#include "firstfault/history.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cstring>
#include <utility>
#include <vector>

#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

class Steps {
 public:
  bool add(std::int64_t step, double loss, double rate, double scale, nb::handle shape, const nb::bytes& norms) {
    if (norms.size() % sizeof(double) != 0) throw nb::value_error("norms must hold float64 values");
    norms_.resize(norms.size() / sizeof(double));
    if (!norms_.empty()) std::memcpy(norms_.data(), norms.data(), norms.size());
    warning_due_ = history_.add({step, loss, rate, scale, read_shape(shape)}, norms_);
    return warning_due_;
  }

  std::optional<Divergence> diverged(const nb::list& names) {
    std::vector<std::string> spelled;
    for (const nb::handle name : names) spelled.push_back(utf8(nb::str(name)));
    return history_.diverged(spelled, !std::exchange(warning_due_, false));
  }

 private:
  InputShape read_shape(nb::handle shape) {
    if (shape.is_none()) return {};
    if (PyLong_Check(shape.ptr())) return {.id = PyLong_AsUnsignedLongLongMask(shape.ptr())};
    sizes_.clear();
    for (const nb::handle size : shape) sizes_.push_back(nb::cast<std::int64_t>(size));
    return sizes_.empty() ? InputShape{} : InputShape::of(sizes_);
  }

  History history_;
  bool warning_due_ = false;
  std::vector<double> norms_;
  std::vector<std::int64_t> sizes_;
};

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
      .def_prop_ro("code", [](const Divergence& found) { return found.explanation.code; })
      .def_prop_ro("cause", [](const Divergence& found) { return found.explanation.cause; })
      .def_prop_ro("fix", [](const Divergence& found) { return found.explanation.fix; });
  nb::class_<Steps>(module, "History")
      .def(nb::init<>())
      .def("add", &Steps::add, "step"_a, "loss"_a, "lr"_a, "input_scale"_a, "input_shape"_a.none(), "norms"_a)
      .def("diverged", &Steps::diverged, "names"_a);
}

}  // namespace firstfault::python
