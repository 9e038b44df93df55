#include "message.h"

#include <nanobind/stl/string.h>

namespace nb = nanobind;

namespace firstfault::python {
namespace {

struct Converter {
  nb::object operator()(std::monostate) const { return nb::none(); }
  nb::object operator()(const Message& message) const { return to_python(message); }
  nb::object operator()(const auto& value) const { return nb::cast(value); }
  nb::object operator()(const std::vector<ParameterValue>& values) const {
    nb::list list;
    for (const ParameterValue& value : values) list.append(std::visit(*this, value));
    return list;
  }
};

}  // namespace

nb::object to_python(const Message& message) {
  nb::dict parameters;
  for (const auto& [name, value] : message.parameters) parameters[name] = std::visit(Converter{}, value);
  return nb::module_::import_("firstfault._base.catalogue").attr("Message")(message.key, **parameters);
}

}  // namespace firstfault::python
