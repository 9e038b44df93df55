// Binds the stored series of an optimizer, and the comparison of two.
#include "firstfault/series.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <charconv>
#include <cmath>

#include "firstfault/first_difference.h"
#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

// Five digits are enough for a chart, and keep a report small.
nb::object brief(float value) {
  if (!std::isfinite(value)) return nb::none();
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), value, std::chars_format::scientific, 4).ptr;
  double rounded = 0;
  std::from_chars(digits.data(), end, rounded);
  return nb::float_(rounded);
}

nb::tuple chart_of(const Series& series, std::size_t points, std::size_t group) {
  const std::vector<Row> rows = chart(series, points, group);
  nb::list steps;
  nb::list columns;
  for (const Row& row : rows) steps.append(row.first_step);
  for (std::size_t column = 0; !rows.empty() && column < rows.front().values.size(); ++column) {
    nb::list values;
    for (const Row& row : rows) values.append(brief(row.values[column]));
    columns.append(values);
  }
  return nb::make_tuple(steps, columns);
}

void bind_first_difference(nb::module_& module) {
  nb::class_<StepRange>(module, "StepRange").def_ro("first", &StepRange::first).def_ro("last", &StepRange::last);
  nb::class_<Contrast>(module, "Contrast")
      .def_ro("steps", &Contrast::steps)
      .def_ro("a", &Contrast::a)
      .def_ro("b", &Contrast::b);
  nb::enum_<Clue>(module, "Clue")
      .value("ONLY_WEIGHTS", Clue::kOnlyWeights)
      .value("FIRST_GRADIENT", Clue::kFirstGradient)
      .value("MOST_WEIGHTS", Clue::kMostWeights)
      .value("MOST_GRADIENT", Clue::kMostGradient);
  nb::class_<Suspect>(module, "SuspectLayer")
      .def_ro("layer", &Suspect::layer)
      .def_ro("clue", &Suspect::clue)
      .def_ro("norms", &Suspect::norms);
  nb::class_<FirstDifference>(module, "FirstDifference")
      .def_ro("agreed", &FirstDifference::agreed)
      .def_ro("steps", &FirstDifference::steps)
      .def_ro("suspect", &FirstDifference::suspect)
      .def_ro("loss", &FirstDifference::loss)
      .def_ro("learning_rate", &FirstDifference::learning_rate)
      .def_ro("input_scale", &FirstDifference::input_scale)
      .def_ro("rounding", &FirstDifference::rounding)
      .def_ro("visible", &FirstDifference::visible);
  module.def("find_first_difference", &find_first_difference, "a"_a, "b"_a, "same_layers"_a);
}

}  // namespace

void bind_series(nb::module_& module) {
  nb::class_<SeriesWriter>(module, "SeriesWriter")
      .def(nb::init<EventLogWriter&, std::size_t, std::vector<std::uint32_t>>(), nb::keep_alive<1, 2>());
  nb::class_<Series>(module, "Series")
      .def_ro("count", &Series::count)
      .def("chart", &chart_of, "points"_a, "group"_a,
           nb::sig("def chart(self, points: int, group: int) -> tuple[list[int], list[list[float | None]]]"));
  bind_first_difference(module);
  module.def("most_layers", &most_layers);
  module.def("read_series", [](const nb::bytes& path, std::size_t slot) { return read_series(text_of(path), slot); });
}

}  // namespace firstfault::python
