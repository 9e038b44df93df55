// Links each live tensor to the call that made it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

using EntryId = std::int64_t;

// Says which call made a tensor, and what the tensor was like then.
struct Slot {
  EntryId producer = -1;
  std::int64_t version = -1;
  int output = 0;
  std::uint8_t lineage = 0;
  bool needs_grad = false;
};

// Keeps each slot inside a weak reference to its tensor. The tensor's own list of weak references then finds the slot
// with no table, and Python empties it when the tensor dies. An emptied reference is pointed at the next tensor, so a
// call allocates nothing.
class Slots {
 public:
  Slots() = default;
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots();

  // Returns the tensor's slot, or null.
  [[nodiscard]] const Slot* find(PyObject* tensor) const {
    const Reference* reference = reference_to(tensor);
    return reference == nullptr ? nullptr : &reference->slot;
  }
  void assign(PyObject* tensor, const Slot& slot);
  void erase(PyObject* tensor);
  void clear();

  // Calls `keep(tensor, slot)` for each live tensor, and erases the slots for which it returns false.
  template <class Keep>
  void filter(const Keep& keep);

 private:
  struct Reference {
    PyWeakReference weak;
    const Slots* owner;
    Slot slot;

    [[nodiscard]] bool is_empty() const { return weak.wr_object == Py_None; }
  };

  static PyWeakReference** references_of(PyObject* object) {
    return reinterpret_cast<PyWeakReference**>(reinterpret_cast<char*>(object) + Py_TYPE(object)->tp_weaklistoffset);
  }
  [[nodiscard]] Reference* reference_to(PyObject* tensor) const {
    for (PyWeakReference* weak = *references_of(tensor); weak != nullptr; weak = weak->wr_next) {
      auto* reference = reinterpret_cast<Reference*>(weak);
      if (Py_IS_TYPE(reinterpret_cast<PyObject*>(weak), type_) && reference->owner == this) return reference;
    }
    return nullptr;
  }
  Reference* new_reference(PyObject* tensor);
  static void point(Reference& reference, PyObject* tensor);
  static void unlink(Reference& reference);
  void recycle(Reference* reference);

  static inline PyTypeObject* type_ = nullptr;
  std::array<Reference*, 16> latest_{};  // most results die within a few calls, and their references are still in cache
  std::size_t next_ = 0;
  std::vector<Reference*> older_, spare_;
};

template <class Keep>
void Slots::filter(const Keep& keep) {
  const auto stays = [&](Reference* reference) {
    PyObject* tensor = peek(reinterpret_cast<PyObject*>(reference));
    if (tensor != nullptr && keep(tensor, reference->slot)) return true;
    unlink(*reference);
    return false;
  };
  for (Reference* reference : latest_) {
    if (reference != nullptr) stays(reference);
  }
  std::size_t kept = 0;
  for (Reference* reference : older_) {
    if (stays(reference)) {
      older_[kept++] = reference;
    } else {
      recycle(reference);
    }
  }
  older_.resize(kept);
}

}  // namespace firstfault::python
