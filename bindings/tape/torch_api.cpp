#include "tape/torch_api.h"

#include <array>
#include <cstring>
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

std::uintptr_t word_at(std::int64_t address, std::size_t offset) {
  std::uintptr_t word = 0;
  std::memcpy(&word, reinterpret_cast<const char*>(address) + offset, sizeof word);
  return word;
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
  find_borrowing_deleter(torch);
}

// Every storage that borrows its memory has the same deleter, and no public attribute tells: pinned, loaded and shared
// storages are not resizable either. The field is found by comparing two storages that borrow with one that does not.
void Torch::find_borrowing_deleter(nb::handle torch) {
  constexpr std::size_t kMostBytes = 64;
  const Unobserved unobserved(*this);
  const auto borrowing = [&] {
    return torch.attr("frombuffer")(nb::bytearray("ab", 2), nb::arg("dtype") = torch.attr("uint8"));
  };
  const std::array<nb::object, 2> borrowers{borrowing(), borrowing()};
  const nb::object owner = torch.attr("UntypedStorage")(2, nb::arg("device") = "cpu");
  const std::int64_t first = storage(borrowers[0].ptr());
  const std::int64_t second = storage(borrowers[1].ptr());
  if (first == 0 || second == 0) return;
  const auto other = nb::cast<std::int64_t>(owner.attr("_cdata"));
  const auto data = nb::cast<std::uintptr_t>(borrowers[0].attr("data_ptr")());
  bool after_data = false;
  for (std::size_t offset = 0; offset < kMostBytes && deleter_at_ == 0; offset += sizeof(std::uintptr_t)) {
    const std::uintptr_t word = word_at(first, offset);
    if (after_data && word == word_at(second, offset) && word != word_at(other, offset)) {
      deleter_at_ = offset;
      borrowing_deleter_ = word;
    }
    after_data = after_data || word == data;
  }
}

bool Torch::borrows_memory(PyObject* tensor) const {
  const std::int64_t address = deleter_at_ == 0 ? 0 : storage(tensor);
  return address != 0 && word_at(address, deleter_at_) == borrowing_deleter_;
}

bool Torch::is_light(PyObject* module) const {
  const auto empty = [&](nb::handle name) {
    const nb::object members = nb::getattr(module, name, nb::none());
    return PyDict_Check(members.ptr()) && PyDict_GET_SIZE(members.ptr()) == 0;
  };
  return empty(modules_) && empty(parameters_);
}

bool Torch::is_leaf(PyObject* tensor) const {
  // A view of a parameter that was made under no_grad refuses once it has been written to.
  return integer_or(PyObject_GetAttr(tensor, is_leaf_.ptr()), 1) != 0;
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
