// Captures where the program is, and the variables of the loops that it is in, for a few nanoseconds a frame.
#pragma once

#include <nanobind/nanobind.h>

#include "pool.h"

namespace firstfault::python {

struct CallPath;

int offset_of(PyFrameObject* frame);
// Returns a frame's variable, or null if it is not bound. `index` is its place among the locals, or -1 for a global.
nanobind::object variable(PyFrameObject* frame, nanobind::handle name, int index);

// Holds the frames of one call, without keeping them alive.
class Stack {
 public:
  // Captures the caller's stack. `loop_variables(code, offset)` lists (name, index among the frame's locals or -1 for a
  // global). It is asked once for each place.
  static Stack capture(nanobind::handle loop_variables);
  // Does the same for a stack that is empty, and reuses its memory.
  void fill(nanobind::handle loop_variables);
  void clear();
  [[nodiscard]] const void* memory() const { return values_.data(); }

  // Returns (code, offset, {loop variable: value}) for each frame, innermost first.
  [[nodiscard]] nanobind::list frames() const;

 private:
  const CallPath* path_ = nullptr;
  nanobind::object owner_;                 // of the path
  PooledVector<nanobind::object> values_;  // one for each variable along the path; null where it is not a plain value
};

}  // namespace firstfault::python
