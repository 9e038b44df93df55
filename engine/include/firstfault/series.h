// Stores one optimizer's steps in the event log, for charts and for comparing runs. docs/formats.md gives the layout.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "firstfault/event_log.h"
#include "firstfault/history.h"

namespace firstfault {

// Numbers the values of a row. Each layer's gradient norm follows these, and then the norm of its weights as the update
// before left them.
enum SeriesColumn : std::uint8_t { kLoss, kLearningRate, kGradientNorm, kInputScale, kFirstLayer };

// Returns how many layers this slot of an event log tells apart, or 0 if there is no such slot.
std::size_t most_layers(std::size_t slot);

// Writes the series of one optimizer. It is not thread-safe, and is valid while the event log lives.
class SeriesWriter {
 public:
  // `layer_of` has the layer of each parameter. With no room in the event log or on the disk, the steps are only timed.
  SeriesWriter(EventLogWriter& log, std::size_t slot, std::vector<std::uint32_t> layer_of);

  // Adds a step, with the gradient norm of each parameter.
  void add(const Observation& observation, std::span<const double> norms);
  // Adds the norm of each parameter after the update, where that is known.
  void weigh(std::span<const double> norms);

 private:
  bool claim(std::size_t& claimed, std::size_t end);
  void time_step();
  void measure(const Observation& observation, std::span<const double> norms, std::span<float> values);
  double by_layer(std::span<const double> norms, std::span<float> layers);

  std::span<std::uint32_t> pace_;
  std::span<std::byte> room_;
  std::vector<std::uint32_t> layer_of_;
  std::vector<double> squares_;
  std::vector<float> weights_;
  std::size_t marks_claimed_ = 0;
  std::size_t rows_claimed_ = 0;
  std::uint64_t count_ = 0;
  std::uint64_t digest_ = 0;
  std::optional<std::chrono::steady_clock::time_point> last_;
};

// Holds neighbouring updates, and the largest value that each column had in them. NaN is unknown.
struct Row {
  std::uint64_t begin = 0;  // positions among this optimizer's updates
  std::uint64_t end = 0;
  std::uint32_t first_step = 0;
  std::uint32_t last_step = 0;
  std::vector<float> values;

  void absorb(const Row& later);
};

// Holds a digest of every update before `end`, the last of which was `step`.
struct Checkmark {
  std::uint64_t end = 0;
  std::uint32_t step = 0;
  std::uint32_t digest = 0;
};

// Holds a series as it was read.
struct Series {
  std::uint64_t count = 0;
  std::size_t layers = 0;
  std::vector<Row> rows;  // single updates at the start and at the end, and ever wider spans between
  std::vector<Checkmark> marks;
};

// Reads one slot's series. May be called while the event log is being written. Throws EventLogError.
Series read_series(const std::string& path, std::size_t slot);

// Returns at most `points` rows, in which the latest updates stay single, and each `group` neighbouring layers are one.
// The weights are left out.
std::vector<Row> chart(const Series& series, std::size_t points, std::size_t group);

}  // namespace firstfault
