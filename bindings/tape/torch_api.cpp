#include "tape/torch_api.h"

#include <array>
#include <vector>

namespace firstfault::python {
namespace {

// Sparse, nested and lazy tensors refuse some questions, which is an answer too.
std::int64_t integer_or(PyObject* result, std::int64_t fallback) {
  const nb::object owned = nb::steal(result);
  if (result != nullptr && PyLong_Check(result)) return PyLong_AsLongLong(result);
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return fallback;
}

}  // namespace

const Torch& Torch::shared() {
  static const Torch* torch = nullptr;
  if (torch == nullptr) torch = new Torch(nb::module_::import_("torch"));
  return *torch;
}

Torch::Torch(nb::handle torch) {
  const nb::object core = torch.attr("_C");
  tensor_type_ = torch.attr("Tensor");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  module_type_ = torch.attr("nn").attr("Module");
  grad_enabled_ = core.attr("is_grad_enabled");
  autocast_enabled_ = core.attr("_is_any_autocast_enabled");
  transforming_ = core.attr("_are_functorch_transforms_active");
  threads_ = core.attr("get_num_threads");
  is_inference_ = tensor_type_.attr("is_inference");
  storage_address_ = core.attr("_storage_address");
  mode_count_ = core.attr("_len_torch_function_stack");
  pop_mode_ = core.attr("_pop_torch_function_stack");
  push_mode_ = core.attr("_push_on_torch_function_stack");
  disable_overrides_ = core.attr("DisableTorchFunction");
  const nb::object enter = nb::module_::import_("torch.utils._device").attr("DeviceContext").attr("__enter__");
  default_device_sinks_ =
      enter.attr("__code__").attr("co_names").attr("__contains__")("_len_torch_function_stack").is(Py_True);
}

bool Torch::is_light(PyObject* module) const {
  const auto empty = [&](nb::handle name) {
    const nb::object members = nb::getattr(module, name, nb::none());
    return PyDict_Check(members.ptr()) && PyDict_GET_SIZE(members.ptr()) == 0;
  };
  return empty(modules_) && empty(parameters_);
}

bool Torch::training(PyObject* module) const { return nb::getattr(module, training_, nb::none()).is(Py_True); }

std::int64_t Torch::version(PyObject* tensor, bool trains) const {
  // An inference tensor refuses, slowly. In training there is hardly ever one, so asking first would cost more.
  if (!trains && checked(PyObject_CallOneArg(is_inference_.ptr(), tensor)).is(Py_True)) return -1;
  return integer_or(PyObject_GetAttr(tensor, version_.ptr()), -1);
}

std::int64_t Torch::bytes(PyObject* tensor) const {
  constexpr std::int64_t kGuess = 1 << 20;
  return integer_or(PyObject_GetAttr(tensor, nbytes_.ptr()), kGuess);
}

std::int64_t Torch::storage(PyObject* tensor) const {
  return integer_or(PyObject_CallOneArg(storage_address_.ptr(), tensor), 0);
}

std::optional<int> Torch::remove_mode(nb::handle mode) const {
  std::vector<nb::object> above;
  std::optional<int> position;
  for (auto left = static_cast<int>(modes()); left > 0 && !position; --left) {
    nb::object top = pop_mode();
    if (top.is(mode)) {
      position = left - 1;
    } else {
      above.push_back(std::move(top));
    }
  }
  for (auto other = above.rbegin(); other != above.rend(); ++other) push_mode(*other);
  return position;
}

void Torch::insert_mode(nb::handle mode, int position) const {
  std::vector<nb::object> above;
  for (long count = modes(); count > position; --count) above.push_back(pop_mode());
  // torch.set_default_device may have been called while we were away.
  while (default_device_sinks_ && !above.empty() && nb::hasattr(above.back(), "old_device")) {
    push_mode(above.back());
    above.pop_back();
  }
  push_mode(mode);
  for (auto other = above.rbegin(); other != above.rend(); ++other) push_mode(*other);
}

Torch::Unobserved::Unobserved(const Torch& torch, bool needed) : torch_(torch) {
  if (!needed) return;
  guard_ = torch.disable_overrides_();
  checked(PyObject_CallMethodNoArgs(guard_.ptr(), torch.enter_.ptr()));
}

Torch::Unobserved::~Unobserved() {
  if (!guard_.is_valid()) return;
  const std::array<PyObject*, 4> arguments{guard_.ptr(), Py_None, Py_None, Py_None};
  PyObject* result = PyObject_VectorcallMethod(torch_.exit_.ptr(), arguments.data(), arguments.size(), nullptr);
  if (result == nullptr) PyErr_Clear();
  Py_XDECREF(result);
}

}  // namespace firstfault::python
