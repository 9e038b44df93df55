// Turns PyTorch tensors into engine views. Any tensor can be asked through its public attributes; ordinary ones have a
// way that is ten times as fast.
#include <nanobind/stl/string.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "arrays.h"
#include "dlpack.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

// Runs a Python `with` block.
class Entered {
 public:
  explicit Entered(nb::object manager) : manager_(std::move(manager)) { manager_.attr("__enter__")(); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    PyObject* result = PyObject_CallMethod(manager_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
    if (result == nullptr) PyErr_Clear();
    Py_XDECREF(result);
  }

 private:
  nb::object manager_;
};

std::uint64_t word_at(std::uintptr_t base, std::size_t offset) {
  std::uint64_t word = 0;
  std::memcpy(&word, reinterpret_cast<const void*>(base + offset), sizeof word);
  return word;
}

// Reads two fields of a tensor in place. DLPack describes a negated view, a tensor of implicit zeros and one whose
// storage was freed as if they were ordinary, and asking a tensor about these goes through __torch_function__. Its
// dispatch keys and storage offset tell them all apart, so those two fields are read in place. Where they lie is found
// by looking at tensors with known values.
struct Shortcut {
  const dlpack::ExchangeApi* api;
  std::size_t impl_at;  // in the Python object; the next two are in the TensorImpl that it points to
  std::size_t keys_at;
  std::size_t storage_offset_at;
  std::uint64_t ordinary_keys;
  std::uint64_t host_keys;  // those of them that a tensor elsewhere lacks
};

struct Known {
  std::uintptr_t base;
  std::uint64_t value;
};

std::optional<std::size_t> find_field(Known first, Known second, std::size_t limit) {
  for (std::size_t offset = 0; offset + sizeof(std::uint64_t) <= limit; offset += sizeof(std::uint64_t)) {
    if (word_at(first.base, offset) == first.value && word_at(second.base, offset) == second.value) return offset;
  }
  return std::nullopt;
}

std::optional<Shortcut> find_shortcut(nb::handle torch) try {
  constexpr std::size_t kImplBytes = 192;
  const nb::object capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__");
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  if (api->major != 1 || api->describe == nullptr) return std::nullopt;

  // The first tensor may arrive under any of the program's modes, which must neither see nor alter these two.
  const nb::object core = torch.attr("_C");
  const Entered no_functions(core.attr("DisableTorchFunction")());
  const Entered no_inference(core.attr("_InferenceMode")(false));
  const Entered no_dispatch(core.attr("_DisableTorchDispatch")());
  const Entered no_transforms(core.attr("_DisableFuncTorch")());
  const nb::object plain = torch.attr("empty")(64, "device"_a = "cpu").attr("narrow")(0, 37, 5);
  const nb::object negated = plain.attr("narrow")(0, 2, 3).attr("_neg_view")();

  const auto address = [](nb::handle tensor) { return reinterpret_cast<std::uintptr_t>(tensor.ptr()); };
  const auto impl = [](nb::handle tensor) { return nb::cast<std::uintptr_t>(tensor.attr("_cdata")); };
  const auto keys = [&](nb::handle tensor) {
    return nb::cast<std::uint64_t>(core.attr("_dispatch_keys")(tensor).attr("raw_repr")());
  };
  const auto impl_at = find_field({address(plain), impl(plain)}, {address(negated), impl(negated)},
                                  nb::cast<std::size_t>(core.attr("TensorBase").attr("__basicsize__")));
  const auto keys_at = find_field({impl(plain), keys(plain)}, {impl(negated), keys(negated)}, kImplBytes);
  const auto storage_offset_at = find_field({impl(plain), 37}, {impl(negated), 39}, kImplBytes);
  if (!impl_at || !keys_at || !storage_offset_at || keys(plain) == keys(negated)) return std::nullopt;
  const nb::object elsewhere = torch.attr("empty")(1, "device"_a = "meta");
  return Shortcut{api, *impl_at, *keys_at, *storage_offset_at, keys(plain), keys(plain) & ~keys(elsewhere)};
} catch (const std::exception&) {
  return std::nullopt;
}

// Never released, as tensors may be viewed until the interpreter is gone.
struct Torch {
  PyTypeObject* tensor;
  nb::object lazy, strided, plain_dispatch, disable_functions;
  std::optional<Shortcut> shortcut;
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
                           find_shortcut(module)};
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
  if (!torch.shortcut || fallback_forced) return fill_from_attributes(torch, tensor, view);
  const Shortcut& shortcut = *torch.shortcut;
  const std::uintptr_t impl = word_at(reinterpret_cast<std::uintptr_t>(tensor), shortcut.impl_at);
  if (impl == 0) return false;
  if (const std::uint64_t keys = word_at(impl, shortcut.keys_at); (keys & ~shortcut.ordinary_keys) != 0)
    return (keys & shortcut.host_keys) != 0 && fill_from_attributes(torch, tensor, view);
  dlpack::Tensor described;
  if (shortcut.api->describe(tensor, &described) != 0) {
    PyErr_Clear();
    return false;
  }
  // Types of under 8 bits are described as the bytes that hold them.
  if (described.type_bits == 8 && described.type_code <= 1) return fill_from_attributes(torch, tensor, view);
  if (!dlpack::fill(described, view)) return false;
  const std::uint64_t offset = word_at(impl, shortcut.storage_offset_at) * (described.type_bits / 8);
  if (view.data != nullptr && reinterpret_cast<std::uintptr_t>(view.data) != offset) return true;
  return view.count() == 0 && !is_lazy(torch, tensor);
}

bool is_switched_on(const char* name) noexcept {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

bool device_path_forced = is_switched_on("FIRSTFAULT_DEVICE_PATH");

bool is_tensor(PyObject* object) {
  const Torch* torch = loaded_torch != nullptr ? loaded_torch : load_torch();
  return torch != nullptr && PyObject_TypeCheck(object, torch->tensor);
}

std::optional<ArrayView> view_tensor(PyObject* tensor) {
  std::optional<ArrayView> view;
  if (is_tensor(tensor) && !fill(*loaded_torch, tensor, view.emplace())) view.reset();
  return view;
}

void force_tensor_fallback(bool forced) { fallback_forced = forced; }

}  // namespace firstfault::python
