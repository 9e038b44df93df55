#include "tape/torch_api.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace firstfault::python {
namespace {

constexpr const char* kThreadKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";

void* symbol(void* library, const char* name) {
  void* address = library == nullptr ? nullptr : dlsym(library, name);
  if (address == nullptr) throw std::runtime_error(std::string("this PyTorch does not export ") + name);
  return address;
}

}  // namespace

const Torch& Torch::shared() {
  static const Torch* torch = nullptr;
  if (torch != nullptr) return *torch;
  const nb::object module = nb::module_::import_("torch");
  const TensorLayout* layout = tensor_layout();
  if (layout == nullptr) throw std::runtime_error("this PyTorch's tensors are not laid out as expected");
  torch = new Torch(module, *layout);
  return *torch;
}

Torch::Torch(nb::handle torch, const TensorLayout& layout)
    : layout_(layout),
      tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      module_type_(torch.attr("nn").attr("Module")),
      threads_(torch.attr("get_num_threads")) {
  find_symbols(torch.attr("_C"));
}

// Each is a function of a few instructions, which costs ten times as much when it is called through Python.
void Torch::find_symbols(nb::handle core) {
  const nb::object path = checked(PyUnicode_EncodeFSDefault(core.attr("__file__").ptr()));
  library_ = dlopen(PyBytes_AS_STRING(path.ptr()), RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(symbol(library_, name));
  };
  find(grad_enabled_, "_ZN3c108GradMode10is_enabledEv");
  find(function_mode_enabled_, "_ZN2at4impl27torch_function_mode_enabledEv");
  find(overrides_, "_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv");
  find(set_overrides_, "_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE");
  find(requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv");
  find(dispatch_modes_, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv");
  find(autocast_type_, "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE");
  find(mapping_, "_ZN2at12MapAllocator11fromDataPtrERKN3c107DataPtrE");
  symbol(library_, kThreadKeys);
  const Entered no_functions(core.attr("DisableTorchFunction")());
  if (!is_unobserved()) throw std::runtime_error("this PyTorch turns its overrides off in an unexpected way");
}

const std::array<std::uint64_t, 2>* Torch::thread_keys() const {
  return static_cast<const std::array<std::uint64_t, 2>*>(symbol(library_, kThreadKeys));
}

bool Torch::is_light(PyObject* module) const {
  const auto empty = [&](nb::handle name) {
    const nb::object members = nb::getattr(module, name, nb::none());
    return PyDict_Check(members.ptr()) && PyDict_GET_SIZE(members.ptr()) == 0;
  };
  return empty(modules_) && empty(parameters_);
}

bool Torch::is_replica(PyObject* module) const {
  static PyObject* const name = PyUnicode_InternFromString("_is_replica");
  // A module's own `__getattr__` would be slow to say that it has no such attribute.
  return PyDict_GetItem(checked(PyObject_GenericGetDict(module, nullptr)).ptr(), name) == Py_True;
}

bool Torch::is_leaf(PyObject* tensor) const {
  const Unobserved unobserved(*this);
  const nb::object answer = nb::steal(PyObject_GetAttr(tensor, is_leaf_.ptr()));
  if (answer.is_valid()) return answer.is(Py_True);
  // A view of a parameter that was made under no_grad refuses once it has been written to.
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return true;
}

bool Torch::is_view(PyObject* tensor) const {
  const Unobserved unobserved(*this);
  return !get(tensor, base_).is_none();
}

nb::object Torch::storage_object(PyObject* tensor) const {
  static PyObject* const untyped_storage = PyUnicode_InternFromString("untyped_storage");
  const Unobserved unobserved(*this);
  return checked(PyObject_CallMethodNoArgs(tensor, untyped_storage));
}

std::optional<ArrayView> Torch::view_sparse(PyObject* object, TensorLayout::Member member) const {
  const std::uintptr_t impl =
      device_path_forced || !is_tensor(object) ? 0 : layout_.sparse_member(layout_.impl(object), member);
  if (impl == 0 || !layout_.is_ordinary(impl)) return std::nullopt;
  std::optional<ArrayView> view(std::in_place);
  if (!layout_.describe(impl, *view)) view.reset();
  return view;
}

bool Torch::training(PyObject* module) const { return nb::getattr(module, training_, nb::none()).is(Py_True); }

}  // namespace firstfault::python
