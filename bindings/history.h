// An optimizer's history, as Python and the tape share it.
#pragma once

#include <span>

#include "firstfault/history.h"

namespace firstfault::python {

struct StepHistory {
  bool add(const Observation& observation, std::span<const double> norms) {
    ++steps;
    parameters = norms.size();
    return warning_due = history.add(observation, norms);
  }

  History history;
  std::int64_t steps = 0;
  std::size_t parameters = 0;
  bool warning_due = false;
};

}  // namespace firstfault::python
