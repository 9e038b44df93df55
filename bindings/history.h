// Shares an optimizer's history between Python and the tape.
#pragma once

#include <nanobind/nanobind.h>

#include <cmath>
#include <numeric>
#include <span>

#include "firstfault/history.h"
#include "firstfault/series.h"

namespace firstfault::python {

// Feeds each step to the divergence check and to the stored series.
struct StepHistory {
  bool add(const Observation& observation, std::span<const double> norms) {
    ++steps;
    parameters = norms.size();
    if (series.is_valid()) nanobind::inst_ptr<SeriesWriter>(series)->add(observation, norms);
    return warning_due = history.add(observation, norms);
  }

  void weigh(std::span<const double> norms) {
    weights_norm = std::sqrt(std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0));
    if (series.is_valid()) nanobind::inst_ptr<SeriesWriter>(series)->weigh(norms);
  }

  History history;
  nanobind::object series;  // a SeriesWriter, once it is attached
  std::int64_t steps = 0;
  std::size_t parameters = 0;
  double weights_norm = Observation::kUnknown;  // after the last update
  bool warning_due = false;
};

}  // namespace firstfault::python
