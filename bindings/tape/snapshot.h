// Keeps the tape as it stood at one point, for a check that is read later, as on a GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "firstfault/history.h"
#include "tape/entries.h"

namespace firstfault::python {

// Holds the entries and the step's state at that point.
struct TapeSnapshot {
  struct Marks {
    std::shared_ptr<Entry> entry;
    bool pinned;
    bool cleared;
  };

  std::vector<std::shared_ptr<Entry>> entries;
  std::vector<Marks> marks;
  std::vector<nb::object> models;  // of this step and the last, which the program may delete before the check is read
  Stack stack;
  nb::object notes;
  std::int64_t steps = 0;
  std::int64_t resets = 0;
  bool gradients_written = false;
  double loss = Observation::kUnknown;
  double input_scale = Observation::kUnknown;
  InputShape input_shape;
};

}  // namespace firstfault::python
