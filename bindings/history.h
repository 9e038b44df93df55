// An optimizer's history, as Python and the tape share it.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "firstfault/history.h"
#include "firstfault/series.h"

namespace firstfault::python {

struct StepHistory {
  bool add(const Observation& observation, std::span<const double> norms) {
    ++steps;
    parameters = norms.size();
    if (series.is_valid()) nanobind::inst_ptr<SeriesWriter>(series)->add(observation, norms);
    return warning_due = history.add(observation, norms);
  }

  void weigh(std::span<const double> norms) const {
    if (series.is_valid()) nanobind::inst_ptr<SeriesWriter>(series)->weigh(norms);
  }

  History history;
  nanobind::object series;  // a SeriesWriter, once it is attached
  std::int64_t steps = 0;
  std::size_t parameters = 0;
  bool warning_due = false;
};

}  // namespace firstfault::python
