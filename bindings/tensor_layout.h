// Reads the fields of a PyTorch tensor in place, which costs a tenth of asking for them and runs none of the program's
// overrides. Nothing is compiled against PyTorch: where the fields lie is found from tensors with known values.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "firstfault/array.h"

namespace firstfault::python {

// Reads a field of a native object that is known only by its address.
template <class Field = std::uintptr_t>
Field field_at(std::uintptr_t object, std::size_t offset) {
  Field field{};
  std::memcpy(static_cast<void*>(&field), reinterpret_cast<const void*>(object + offset), sizeof field);
  return field;
}

// Holds the offsets of the fields. An `impl` is the address of the c10::TensorImpl behind a Python tensor.
class TensorLayout {
 public:
  // Returns nothing if this PyTorch lays its tensors out in another way.
  static std::optional<TensorLayout> find(nanobind::handle torch);

  [[nodiscard]] std::uintptr_t impl(PyObject* tensor) const {
    return field_at(reinterpret_cast<std::uintptr_t>(tensor), impl_);
  }
  // Returns the address of the c10::StorageImpl, or 0 for a tensor that has none, such as a sparse one.
  [[nodiscard]] std::uintptr_t storage(std::uintptr_t impl) const { return field_at(impl, storage_); }
  [[nodiscard]] std::int64_t count(std::uintptr_t impl) const { return field_at<std::int64_t>(impl, count_); }
  [[nodiscard]] std::int64_t item_size(std::uintptr_t impl) const;
  // Returns the address of the version counter, which a tensor shares with its views.
  [[nodiscard]] std::uintptr_t counter(std::uintptr_t impl) const { return field_at(impl, counter_); }
  // Returns -1 for an inference tensor, which has no version.
  [[nodiscard]] std::int64_t version(std::uintptr_t impl) const {
    return counter(impl) == 0 ? -1 : std::int64_t{field_at<std::uint32_t>(counter(impl), version_)};
  }
  // Returns the function that frees a storage's memory.
  [[nodiscard]] std::uintptr_t deleter(std::uintptr_t storage) const { return field_at(storage, deleter_); }
  // Return the address of a storage's c10::DataPtr, and the size of its memory.
  [[nodiscard]] std::uintptr_t data_pointer(std::uintptr_t storage) const { return storage + data_; }
  [[nodiscard]] std::int64_t capacity(std::uintptr_t storage) const {
    return field_at<std::int64_t>(storage, capacity_);
  }
  [[nodiscard]] bool borrows_memory(std::uintptr_t impl) const {
    return storage(impl) != 0 && deleter(storage(impl)) == borrowing_deleter_;
  }

  // A tensor is ordinary if it is dense, in host memory, and not negated, wrapped or handled by a subclass.
  [[nodiscard]] bool is_ordinary(std::uintptr_t impl) const { return (keys(impl) & ~ordinary_keys_) == 0; }
  [[nodiscard]] bool is_on_host(std::uintptr_t impl) const { return (keys(impl) & host_keys_) != 0; }
  // Describes an ordinary tensor. Returns false if the engine lacks its type, or its memory has been freed.
  bool describe(std::uintptr_t impl, ArrayView& view) const;
  // Returns the `impl` of a sparse COO tensor's indices or values, if it is in host memory. Otherwise it returns 0.
  enum class Member : std::uint8_t { indices, values };
  [[nodiscard]] std::uintptr_t sparse_member(std::uintptr_t impl, Member member) const;
  // Returns true if an ordinary tensor holds no floats, or a few float32 values in a row that are all smaller than
  // `limit`. False tells nothing. For a small result, this costs a fifth of describing it.
  [[nodiscard]] bool is_plainly_below(std::uintptr_t impl, float limit) const;

 private:
  TensorLayout() = default;

  [[nodiscard]] std::uint64_t keys(std::uintptr_t impl) const { return field_at<std::uint64_t>(impl, keys_); }
  [[nodiscard]] std::uint16_t type(std::uintptr_t impl) const { return field_at<std::uint16_t>(impl, type_); }
  void find_geometry(nanobind::handle torch);
  void find_version(nanobind::handle torch);
  void find_memory(nanobind::handle torch);
  void find_sparse(nanobind::handle torch);

  std::size_t impl_ = 0;  // in the Python object
  std::size_t keys_ = 0, storage_ = 0, counter_ = 0, rank_ = 0, offset_ = 0, count_ = 0,
              type_ = 0;                               // in the TensorImpl
  std::size_t version_ = 0;                            // in the version counter
  std::size_t data_ = 0, deleter_ = 0, capacity_ = 0;  // in the StorageImpl
  std::size_t members_ = 0;                            // in the SparseTensorImpl
  std::uint64_t ordinary_keys_ = 0, host_keys_ = 0, sparse_keys_ = 0;
  std::uintptr_t borrowing_deleter_ = 0;
};

// Returns the layout of the PyTorch that is loaded, or null.
const TensorLayout* tensor_layout();

// Runs a Python `with` block.
class Entered {
 public:
  explicit Entered(nanobind::object manager) : manager_(std::move(manager)) { manager_.attr("__enter__")(); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    PyObject* result = PyObject_CallMethod(manager_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
    if (result == nullptr) PyErr_Clear();
    Py_XDECREF(result);
  }

 private:
  nanobind::object manager_;
};

}  // namespace firstfault::python
