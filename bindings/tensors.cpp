// Turns PyTorch tensors into engine views. Any tensor can be asked through its public attributes; ordinary ones have a
// way that is ten times as fast.
#include <nanobind/stl/string.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "arrays.h"
#include "tensor_layout.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

// Never released, as tensors may be viewed until the interpreter is gone.
struct Torch {
  PyTypeObject* tensor;
  nb::object lazy, strided, plain_dispatch, disable_functions;
  std::optional<TensorLayout> layout;
};

const Torch* loaded_torch = nullptr;
bool fallback_forced = false;

const Torch* load_torch() try {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module.is_valid()) return nullptr;
  const nb::object tensor = module.attr("Tensor");
  if (!tensor.is_type()) return nullptr;
  loaded_torch = new Torch{reinterpret_cast<PyTypeObject*>(tensor.ptr()),
                           module.attr("nn").attr("parameter").attr("UninitializedTensorMixin"),
                           module.attr("strided"),
                           tensor.attr("__torch_dispatch__"),
                           module.attr("_C").attr("DisableTorchFunction"),
                           TensorLayout::find(module)};
  return loaded_torch;
} catch (const std::exception&) {
  return nullptr;  // PyTorch is still being imported.
}

bool is_lazy(const Torch& torch, PyObject* tensor) {
  return PyType_IsSubtype(Py_TYPE(tensor), reinterpret_cast<PyTypeObject*>(torch.lazy.ptr())) != 0;
}

bool fill_from_attributes(const Torch& torch, nb::handle tensor, ArrayView& view) try {
  const nb::object dispatch = tensor.type().attr("__torch_dispatch__");
  if (!dispatch.is(torch.plain_dispatch) || is_lazy(torch, tensor.ptr())) return false;
  const Entered no_functions(torch.disable_functions());
  if (!nb::cast<bool>(tensor.attr("is_cpu")) || !torch.strided.is(nb::object(tensor.attr("layout"))) ||
      nb::cast<bool>(tensor.attr("is_nested")) || nb::cast<bool>(tensor.attr("is_neg")())) {
    return false;
  }
  const nb::str type_name(nb::object(tensor.attr("dtype")));
  const auto dtype = dtype_named(std::string_view(type_name.c_str()).substr(std::strlen("torch.")));
  const nb::tuple shape(nb::object(tensor.attr("shape")));
  const nb::tuple strides(tensor.attr("stride")());
  if (!dtype || shape.size() > ArrayView::kMaxRank) return false;
  const auto size = static_cast<std::int64_t>(info(*dtype).size);
  view.dtype = *dtype;
  view.rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    view.strides[axis] = nb::cast<std::int64_t>(strides[axis]) * size;
  }
  const auto data = nb::cast<std::uintptr_t>(tensor.attr("data_ptr")());
  view.data = reinterpret_cast<const void*>(data);
  // With no memory behind it, a tensor's address is its offset from null.
  return view.count() == 0 || data != nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * size;
} catch (const std::exception&) {
  return false;
}

bool fill(const Torch& torch, PyObject* tensor, ArrayView& view) {
  if (!torch.layout || fallback_forced) return fill_from_attributes(torch, tensor, view);
  const TensorLayout& layout = *torch.layout;
  const std::uintptr_t impl = layout.impl(tensor);
  if (impl == 0) return false;
  if (!layout.is_ordinary(impl)) return layout.is_on_host(impl) && fill_from_attributes(torch, tensor, view);
  return layout.describe(impl, view) && (layout.count(impl) > 0 || !is_lazy(torch, tensor));
}

bool is_switched_on(const char* name) noexcept {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

bool device_path_forced = is_switched_on("FIRSTFAULT_DEVICE_PATH");

const TensorLayout* tensor_layout() {
  const Torch* torch = loaded_torch != nullptr ? loaded_torch : load_torch();
  return torch != nullptr && torch->layout ? &*torch->layout : nullptr;
}

bool is_tensor(PyObject* object) {
  const Torch* torch = loaded_torch != nullptr ? loaded_torch : load_torch();
  return torch != nullptr && PyObject_TypeCheck(object, torch->tensor);
}

std::optional<ArrayView> view_tensor(PyObject* tensor) {
  std::optional<ArrayView> view(std::in_place);
  if (!is_tensor(tensor) || !fill(*loaded_torch, tensor, *view)) view.reset();
  return view;
}

void force_tensor_fallback(bool forced) { fallback_forced = forced; }

}  // namespace firstfault::python
