// Finding the tensors in a call's arguments and results.
#pragma once

#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Every tensor in containers and in the attributes of plain objects, in an order that a replay finds again.
void collect_tensors(const Torch& torch, PyObject* object, std::vector<nb::object>& found);

struct Frozen {
  std::vector<nb::object> holes;     // the tensors that were taken out, in order
  std::vector<nb::object> enclosed;  // tensors inside objects that cannot be rebuilt, which stay where they are
};

// A copy of nested tuples, lists and dictionaries with `hole` in place of each tensor, so that it keeps none alive.
nb::object freeze(const Torch& torch, PyObject* object, nb::handle hole, Frozen& frozen);

}  // namespace firstfault::python
