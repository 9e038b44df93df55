#include "jax/jax_api.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <string>

namespace firstfault::python::jax {
namespace {

constexpr std::size_t kMostShardings = 4096;

}  // namespace

Jax& Jax::shared() {
  // No guarded static: an import may let another thread in, which would wait for the guard with the GIL held.
  static Jax* known = nullptr;
  if (known == nullptr) {
    auto* made = new Jax;
    if (known == nullptr) known = made;
  }
  return *known;
}

Jax::Jax() {
  const auto module = [](const char* name) { return nb::module_::import_(name); };
  const nb::object compat = module("firstfault._integrations.jax.compat");
  const nb::object arrays = module("firstfault._integrations.jax.arrays");
  integration = module("firstfault._integrations.jax").attr("integration");
  notes = module("firstfault._base.notes");
  loop_variables = module("firstfault._base.source").attr("loop_variables");
  copies = arrays.attr("copies");
  is_on_host_ = arrays.attr("is_on_host");
  numpy_copy = module("numpy").attr("array");
  numpy_type_ = module("numpy").attr("ndarray");
  array_type_ = compat.attr("array").attr("ArrayImpl");
  any_array_type_ = module("jax").attr("Array");
  flatten_ = module("jax.tree_util").attr("default_registry").attr("flatten");
  if (!nb::hasattr(array_type_, sharding_)) sharding_ = intern("sharding");
  runs_compiled_ = compat.attr("runs_compiled");
  for (const nb::handle pair : compat.attr("usual_settings")()) usual_settings_.emplace_back(pair[0], pair[1]);
}

bool Jax::runs_compiled() const {
  const auto holds = [&](const auto& usual) { return attribute(usual.first, value_).is(usual.second); };
  return (!usual_settings_.empty() && std::ranges::all_of(usual_settings_, holds)) || is_true(runs_compiled_());
}

std::pair<nb::object, nb::object> Jax::flatten(nb::handle tree) const {
  const nb::object both = checked(PyObject_CallOneArg(flatten_.ptr(), tree.ptr()));
  return {nb::borrow(PyTuple_GET_ITEM(both.ptr(), 0)), nb::borrow(PyTuple_GET_ITEM(both.ptr(), 1))};
}

bool Jax::is_array(PyObject* object) const {
  if (nb::handle(object).type().is(array_type_)) return true;
  if (is_numpy(object) || PyFloat_CheckExact(object) || PyLong_CheckExact(object)) return false;
  return nb::isinstance(object, any_array_type_);
}

bool Jax::is_numpy(PyObject* object) const {
  return !nb::handle(object).type().is(array_type_) &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(numpy_type_.ptr())) != 0;
}

bool Jax::is_gone(PyObject* object) const { return is_array(object) && is_true(call_method(object, is_deleted_)); }

bool Jax::is_ready(PyObject* object) const {
  return !is_array(object) || is_gone(object) || is_true(call_method(object, is_ready_));
}

bool Jax::is_on_host(PyObject* object) {
  if (!nb::handle(object).type().is(array_type_)) return false;
  const nb::object sharding = attribute(object, sharding_);
  if (const auto known = shardings_.find(sharding.ptr()); known != shardings_.end()) return known->second.second;
  const bool answer = is_true(is_on_host_(nb::handle(object)));
  if (shardings_.size() >= kMostShardings) shardings_.clear();
  shardings_[sharding.ptr()] = {sharding, answer};
  return answer;
}

std::size_t Jax::bytes_of(PyObject* object) const {
  const bool is_plain = nb::handle(object).type().is(array_type_) || is_numpy(object);
  return is_plain ? nb::cast<std::size_t>(attribute(object, nbytes_)) : 0;
}

bool Jax::wait_for(PyObject* object) const try {
  if (is_array(object)) call_method(object, block_);
  return true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return false;
}

const Jax::Element& Jax::element_of(nb::object numpy_type) {
  for (const Element& element : elements_) {
    if (element.numpy_type.is(numpy_type)) return element;
  }
  const auto name = nb::cast<std::string>(numpy_type.attr("name"));
  const bool is_complex = name.starts_with("complex");
  const auto type = dtype_named(!is_complex ? name : name == "complex64" ? "float32" : "float64");
  return elements_.emplace_back(
      Element{std::move(numpy_type), type && is_float(*type) ? type : std::nullopt, is_complex ? 2 : 1});
}

// The buffer protocol would do, but it has no bfloat16, takes five times as long, and gives up the GIL for each array.
std::optional<ArrayView> Jax::view(PyObject* object) {
  if (!is_on_host(object)) return std::nullopt;
  const nb::object aval = attribute(object, aval_);
  const nb::object shape = attribute(aval, shape_);
  const Element element = element_of(attribute(aval, dtype_));
  if (!element.type || is_gone(object)) return std::nullopt;
  std::int64_t count = element.parts;
  for (const nb::handle size : nb::borrow<nb::tuple>(shape)) count *= nb::cast<std::int64_t>(size);
  return ArrayView::flat(PyLong_AsVoidPtr(call_method(object, pointer_).ptr()), *element.type, count);
}

}  // namespace firstfault::python::jax
