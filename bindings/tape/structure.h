// Finds the tensors in a call's arguments and results.
#pragma once

#include <cstdint>
#include <vector>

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

// Collects what `freeze` took out of a call.
struct Frozen {
  std::vector<nb::object> holes;     // the tensors that were taken out, in order
  std::vector<nb::object> enclosed;  // the tensors inside other objects
  bool copies_arrays = false;        // set by the caller
  bool has_arrays = false;           // NumPy arrays or memoryviews were met
  std::int64_t copied_bytes = 0;
  std::int64_t uncopied_bytes = 0;  // in arrays that are too large to copy
};

// Makes a copy of nested tuples, lists and dictionaries with a hole in place of each tensor, so that it keeps none
// alive. Any other object is kept as it is, unless it holds borrowed memory: then it is taken apart.
nb::object freeze(const Torch& torch, PyObject* object, const Placeholders& placeholders, Frozen& frozen);

}  // namespace firstfault::python
