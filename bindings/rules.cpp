// Binds the cause rules.
#include "firstfault/rules.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>

#include "arrays.h"
#include "firstfault/silent.h"
#include "message.h"
#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

// Keeps alive the values that an operand borrows.
struct OwnedOperand {
  Operand operand;
  nb::object owner;
  std::shared_ptr<std::vector<double>> numbers;
};

struct OwnedCall {
  Call call;
  std::vector<OwnedOperand> owners;
};

double to_double(nb::handle number) {
  const double value = PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

OwnedOperand make_operand(const nb::str& name, nb::handle value, bool mask, const nb::str& made_at) {
  OwnedOperand owned;
  owned.operand.name = utf8(name);
  owned.operand.mask = mask;
  owned.operand.made_at = utf8(made_at);
  const bool list = PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
  if (!list && !PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr())) {
    Borrowed borrowed = borrow(value);
    owned.operand.array = borrowed.view;
    owned.owner = std::move(borrowed.owner);
    return owned;
  }
  owned.numbers = std::make_shared<std::vector<double>>();
  if (list) {
    for (const nb::handle item : value) owned.numbers->push_back(to_double(item));
  } else {
    owned.numbers->push_back(to_double(value));
  }
  owned.operand.literal = true;
  owned.operand.array = ArrayView::flat(owned.numbers->data(), DType::float64, std::ssize(*owned.numbers));
  owned.operand.array.rank = list ? 1 : 0;
  return owned;
}

OwnedCall make_call(const nb::str& op, const nb::str& kernel, std::vector<OwnedOperand> inputs,
                    const std::vector<OwnedOperand>& outputs) {
  OwnedCall owned{{utf8(op), utf8(kernel), {}, {}}, std::move(inputs)};
  for (const OwnedOperand& input : owned.owners) owned.call.inputs.push_back(input.operand);
  for (const OwnedOperand& output : outputs) owned.call.outputs.push_back(output.operand);
  owned.owners.insert(owned.owners.end(), outputs.begin(), outputs.end());
  return owned;
}

template <class Enum>
Enum named(const std::string& name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) throw nb::value_error(("unknown phase or source: " + name).c_str());
  return static_cast<Enum>(found - names.begin());
}

DType type_named(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) throw nb::value_error(("unknown element type: " + std::string(name)).c_str());
  return *dtype;
}

Message explain_call(const std::string& phase, const OwnedCall& call, const std::string& source, const nb::str& tensor,
                     const OwnedCall* forward, const nb::str& hidden_by, const nb::str& hidden_at,
                     const nb::str& optimizer, const nb::dict& settings) {
  Evidence evidence{
      .phase = named<Phase>(phase, {"input", "forward", "backward", "clip", "optimizer", "aggregate", "state"}),
      .source = named<Source>(source, {"operation", "batch", "tensor", "parameter", "buffer"}),
      .tensor = utf8(tensor),
      .call = call.call,
      .forward = forward != nullptr ? std::optional(forward->call) : std::nullopt,
      .hidden_by = utf8(hidden_by),
      .hidden_at = utf8(hidden_at),
      .optimizer = utf8(optimizer),
      .settings = {},
  };
  for (const auto [name, value] : settings) evidence.settings.emplace_back(utf8(nb::str(name)), to_double(value));
  return explain(evidence);
}

}  // namespace

void bind_rules(nb::module_& module) {
  nb::class_<OwnedOperand>(module, "Operand")
      .def(nb::new_(&make_operand), "name"_a, "value"_a, "mask"_a = false, "made_at"_a = "");
  nb::class_<OwnedCall>(module, "Call").def(nb::new_(&make_call), "op"_a, "kernel"_a, "inputs"_a, "outputs"_a);

  module.def("explain", &explain_call, nb::kw_only(), "phase"_a, "call"_a, "source"_a = "operation", "tensor"_a = "",
             "forward"_a = nb::none(), "hidden_by"_a = "", "hidden_at"_a = "", "optimizer"_a = "",
             "settings"_a = nb::dict());
  module.def(
      "explain_clip",
      [](double norm, const std::string& dtype, std::vector<std::pair<std::string, double>> tensors, bool zeroed) {
        return explain_clip({norm, type_named(dtype), std::move(tensors), zeroed});
      },
      "norm"_a, "dtype"_a, "tensors"_a, "zeroed"_a);
  module.def(
      "explain_frozen",
      [](const nb::str& parameter, const nb::str& state, double largest_gradient, const std::string& dtype) {
        return explain_frozen({utf8(parameter), utf8(state), largest_gradient, type_named(dtype)});
      },
      "parameter"_a, "state"_a, "largest_gradient"_a, "dtype"_a);
  static const auto message_class = [] {
    return nb::getattr(nb::module_::import_("firstfault._base.catalogue"), "Message");
  };
  module.def("Explanation", [](nb::handle code, nb::handle cause, nb::handle fix) {
    return message_class().attr("verbatim")(code, cause, fix);
  });
  module.def(
      "explain_skipping",
      [](nb::handle count, nb::handle scale, nb::handle gradient) {
        return message_class()("rules.skipping", "count"_a = count, "scale"_a = scale, "gradient"_a = gradient);
      },
      "count"_a, "scale"_a, "gradient"_a = nb::none());
}

}  // namespace firstfault::python
