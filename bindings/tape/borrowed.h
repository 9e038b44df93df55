// Remembers tensors whose memory belongs to something else, such as a NumPy array or a mapped file. The owner refuses
// to close or resize while such a tensor is alive, so the tape must never be what keeps one alive.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Refers to the tensor weakly, and copies its values when the program lets go of the memory. A batch that is a view of
// a table which stays alive is therefore never copied.
class BorrowedTensor {
 public:
  // Starts to follow a tensor. Call it under `Torch::Unobserved`.
  static std::shared_ptr<BorrowedTensor> of(PyObject* tensor);

  [[nodiscard]] bool refers_to(PyObject* tensor) const;
  // Returns the tensor, or another with its values. None if the memory is gone and could not be copied.
  [[nodiscard]] nb::object tensor();

 private:
  static PyObject* on_release(PyObject* capsule, PyObject* reference);
  void copy_values();
  [[nodiscard]] bool is_mapped() const;

  nb::object tensor_, storage_;  // weak references
  nb::object dtype_, shape_, strides_;
  nb::object values_;  // once the storage is gone: a bytearray, and from the first use a tensor
  std::uintptr_t data_ = 0;
  std::int64_t item_size_ = 0;
  bool needs_grad_ = false;
};

// Returns the same tensor, or a copy if its memory is borrowed.
nb::object with_own_memory(const nb::object& tensor);

}  // namespace firstfault::python
