// Where the program is, and the variables of the loops that it is in, at the cost of a few pointer copies.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace firstfault::python {

struct Site;

int offset_of(PyFrameObject* frame);
// Null if it is not bound. `index` is its place among the frame's locals, or -1 for a global.
nanobind::object variable(PyFrameObject* frame, nanobind::handle name, int index);

class Stack {
 public:
  // `loop_variables(code, offset)` lists (name, index among the frame's locals or -1 for a global). It is asked
  // once for each place.
  static Stack capture(nanobind::handle loop_variables);

  // Innermost first: (code, offset, {loop variable: value}).
  [[nodiscard]] nanobind::list frames() const;

 private:
  std::vector<const Site*> sites_;
  std::vector<nanobind::object> values_;  // one for each variable of each site; null where it is not a plain value
};

}  // namespace firstfault::python
