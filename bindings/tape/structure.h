// Finds the tensors in a call's arguments and results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "pool.h"
#include "tape/invocation.h"
#include "tape/torch_api.h"

namespace firstfault::python {

// Collects every tensor in containers and in the attributes of plain objects, in an order that a replay finds again.
void collect_tensors(const Torch& torch, PyObject* object, std::vector<nb::object>& found);

// Returns whether one of those tensors, or an array beside them, keeps memory from being closed or resized.
bool holds_borrowed_memory(const Torch& torch, PyObject* object);

// Holds the classes that stand in a frozen call for what was taken out of it. See diagnose/placeholders.py.
struct Placeholders {
  nb::object hole, parts, enclosed;
};

// Collects what freezing took out of a call.
struct Extracted {
  std::vector<nb::object>& holes;      // the tensors that were taken out, in order
  std::vector<nb::object> enclosed{};  // the tensors inside other objects
  bool copies_arrays = false;          // set by the caller
  bool has_objects = false;            // something other than a number, text or a slice was kept
  bool has_arrays = false;             // NumPy arrays or memoryviews were met
  std::int64_t copied_bytes = 0;
  std::int64_t uncopied_bytes = 0;  // in arrays that are too large to copy
};

// Holds a call's arguments with a hole in place of each tensor, so that it keeps none alive. Tuples, lists and
// dictionaries are flattened: Python objects for them would cost more than the call, and set off the garbage collector.
// Any other object is kept as it is, unless it holds borrowed memory: then it is taken apart.
class FrozenArguments {
 public:
  void freeze(const Torch& torch, const Invocation& call, Extracted& extracted);
  void clear() { items_.clear(); }
  [[nodiscard]] const void* memory() const { return items_.data(); }

  // Returns (args, kwargs or None), or (None, None) if it is empty.
  [[nodiscard]] std::pair<nb::object, nb::object> rebuild(const Placeholders& placeholders) const;
  // Returns whether any of the floats among the arguments passes the test.
  template <class Test>
  [[nodiscard]] bool any_float(const Test& test) const {
    return std::ranges::any_of(items_, [&](const Item& item) {
      return item.object.is_valid() && PyFloat_Check(item.object.ptr()) && test(PyFloat_AS_DOUBLE(item.object.ptr()));
    });
  }

 private:
  // A container is followed by its contents. `parts` is followed by the four fields of a `Parts`.
  enum class Tag : std::uint8_t { object, hole, enclosed, tuple, list, dict, parts };

  struct Item {
    nb::object object;
    Tag tag;
    std::uint32_t size;  // of a container, or the position of an enclosed tensor
  };

  class Freezer;
  static nb::object rebuild(const Item*& next, const Placeholders& placeholders);

  PooledVector<Item> items_;
};

}  // namespace firstfault::python
