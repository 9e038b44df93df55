// Asks PyTorch about tensors and about the calling thread, without linking against libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <limits>

#include "arrays.h"
#include "tensor_layout.h"

namespace firstfault::python {

namespace nb = nanobind;

// Owns a new reference, or throws the Python error that came in its place.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object intern(const char* text) { return checked(PyUnicode_InternFromString(text)); }

// Returns a borrowed reference to what a weak reference refers to, or null once that is gone.
inline PyObject* peek(nb::handle weak) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(weak.ptr())->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

// Returns the referent, or None once it is gone.
inline nb::object referent(nb::handle weak) { return nb::borrow(peek(weak) == nullptr ? Py_None : peek(weak)); }

// Holds the PyTorch functions and attribute names that the tape uses.
class Torch {
 public:
  // Never destroyed, as it must outlive the interpreter. Throws if PyTorch's tensors or symbols are not as expected.
  static const Torch& shared();

  [[nodiscard]] bool is_tensor(PyObject* object) const { return is_a(object, tensor_type_); }
  [[nodiscard]] bool is_plain(PyObject* object) const { return nb::handle(object).type().is(tensor_type_); }
  [[nodiscard]] bool is_parameter(PyObject* object) const { return !is_plain(object) && is_a(object, parameter_type_); }
  [[nodiscard]] bool is_module(PyObject* object) const { return is_a(object, module_type_); }
  [[nodiscard]] bool is_replica(PyObject* module) const;
  [[nodiscard]] bool is_light(PyObject* module) const;  // it has no parameters and no children

  [[nodiscard]] bool grad_enabled() const { return grad_enabled_(); }
  // Returns whether a function mode of the program's will handle the next call, or all overrides are turned off.
  [[nodiscard]] bool has_function_mode() const { return function_mode_enabled_(); }
  [[nodiscard]] bool is_unobserved() const { return overrides_() == kAllOverridesOff; }
  [[nodiscard]] bool has_dispatch_mode() const { return dispatch_modes_() > 0; }
  [[nodiscard]] std::int8_t autocast_type(std::int8_t device) const { return autocast_type_(device); }
  // Returns where the calling thread keeps the dispatch keys that it has turned on and off.
  [[nodiscard]] const std::array<std::uint64_t, 2>* thread_keys() const;
  [[nodiscard]] unsigned threads() const { return nb::cast<unsigned>(threads_()); }

  [[nodiscard]] bool requires_grad(PyObject* tensor) const { return requires_grad_(layout_.impl(tensor)); }
  [[nodiscard]] bool is_leaf(PyObject* tensor) const;
  [[nodiscard]] bool is_view(PyObject* tensor) const;
  [[nodiscard]] bool training(PyObject* module) const;
  [[nodiscard]] nb::object grad(PyObject* tensor) const { return get(tensor, grad_); }
  // Returns -1 where PyTorch keeps no version.
  [[nodiscard]] std::int64_t version(PyObject* tensor) const { return layout_.version(layout_.impl(tensor)); }
  [[nodiscard]] std::uintptr_t counter(PyObject* tensor) const { return layout_.counter(layout_.impl(tensor)); }
  [[nodiscard]] std::int64_t count(PyObject* tensor) const { return layout_.count(layout_.impl(tensor)); }
  [[nodiscard]] std::int64_t bytes(PyObject* tensor) const {
    constexpr std::int64_t kSparseGuess = 1 << 20;
    return storage(tensor) == 0 ? kSparseGuess : count(tensor) * layout_.item_size(layout_.impl(tensor));
  }
  // Returns 0 where there is no storage.
  [[nodiscard]] std::int64_t storage(PyObject* tensor) const {
    return static_cast<std::int64_t>(layout_.storage(layout_.impl(tensor)));
  }
  // Returns the storage's Python object, which lives as long as the memory does.
  [[nodiscard]] nb::object storage_object(PyObject* tensor) const;
  // Returns whether the memory belongs to something else, as after from_numpy, frombuffer or from_dlpack. So does a
  // small batch from a worker, which keeps a file open: the tape's budget of bytes would not limit the number of those.
  [[nodiscard]] bool borrows_memory(PyObject* tensor) const {
    constexpr std::int64_t kSmallMapping = 256 << 10;
    const std::uintptr_t impl = layout_.impl(tensor), memory = layout_.storage(impl);
    if (layout_.borrows_memory(impl)) return true;
    return memory != 0 && layout_.capacity(memory) < kSmallMapping && mapping_(layout_.data_pointer(memory)) != nullptr;
  }

  // Views the indices or the values of a sparse COO tensor in host memory. Any other object gives nothing.
  [[nodiscard]] std::optional<ArrayView> view_sparse(PyObject* object, TensorLayout::Member member) const;
  // Returns true if a glance shows a tensor's values to be in host memory and below the limit. False tells nothing.
  [[nodiscard]] bool is_plainly_below(PyObject* tensor, float limit = std::numeric_limits<float>::infinity()) const {
    return !device_path_forced && layout_.is_plainly_below(layout_.impl(tensor), limit);
  }

  // Hides our calls from the tape, and from the program's own modes and tensor subclasses, while it lives.
  class Unobserved {
   public:
    explicit Unobserved(const Torch& torch) : torch_(torch), before_(torch.overrides_()) {
      torch.set_overrides_(kAllOverridesOff);
    }
    ~Unobserved() { torch_.set_overrides_(before_); }
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;

   private:
    const Torch& torch_;
    int before_;
  };

 private:
  static constexpr int kAllOverridesOff = 2;  // at::impl::ALL_DISABLED

  Torch(nb::handle torch, const TensorLayout& layout);

  void find_symbols(nb::handle core);

  static bool is_a(PyObject* object, nb::handle type) {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  }
  static nb::object get(PyObject* object, nb::handle name) { return checked(PyObject_GetAttr(object, name.ptr())); }

  TensorLayout layout_;
  nb::object tensor_type_, parameter_type_, module_type_;
  bool (*grad_enabled_)() = nullptr;
  bool (*function_mode_enabled_)() = nullptr;
  int (*overrides_)() = nullptr;
  void (*set_overrides_)(int) = nullptr;
  bool (*requires_grad_)(std::uintptr_t) = nullptr;
  std::int64_t (*dispatch_modes_)() = nullptr;
  std::int8_t (*autocast_type_)(std::int8_t) = nullptr;
  void* (*mapping_)(std::uintptr_t) = nullptr;
  void* library_ = nullptr;
  nb::object threads_;
  nb::object is_leaf_ = intern("is_leaf"), grad_ = intern("grad"), training_ = intern("training");
  nb::object base_ = intern("_base"), parameters_ = intern("_parameters"), modules_ = intern("_modules");
};

}  // namespace firstfault::python
