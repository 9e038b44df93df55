// Keeps a bounded history of one optimizer's steps, which tells whether a run has blown up, since when, and why.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "firstfault/message.h"

namespace firstfault {

// Identifies the shape of a step's input.
struct InputShape {
  static constexpr int kMaxRank = 6;

  std::uint64_t id = 0;  // equal for equal shapes; 0 for unknown
  int rank = 0;          // 0 when only the id is known
  std::array<std::int64_t, kMaxRank> sizes{};

  static InputShape of(std::span<const std::int64_t> sizes);
};

// Holds the numbers of one step. NaN is unknown.
struct Observation {
  static constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

  std::int64_t step = 0;
  double loss = kUnknown;
  double learning_rate = kUnknown;
  double input_scale = kUnknown;
  InputShape input_shape{};
};

enum class Change : std::uint8_t { none, learning_rate, input_scale, input_shape };

// Describes a blow-up: when it began, where, and what changed then.
struct Divergence {
  std::int64_t onset = 0;
  std::int64_t steps = 0;  // from the onset to the last finite step, both included
  double growth = 0;       // of the loss, or of the gradient norm where the loss is unknown
  std::string layer;       // whose gradient grew first; empty for unknown
  Change change = Change::none;
  Message message;
};

// Keeps the latest steps one by one and older ones ever more coarsely: at most 512 entries, for over a million steps.
class History {
 public:
  History();
  History(History&&) noexcept;
  History& operator=(History&&) noexcept;
  ~History();

  // Adds a step. `norms` has the gradient norm of each parameter, in a fixed order; more may be appended later. Returns
  // true, once at most, when the run is blowing up although its values are finite.
  bool add(const Observation& observation, std::span<const double> norms);

  // Returns the blow-up that the run is in, if any. `names` are the parameters', and a layer is a name up to its last
  // dot. `overflowed` says that a NaN or an Inf has appeared, which makes it a fault and not a warning.
  [[nodiscard]] std::optional<Divergence> diverged(std::span<const std::string> names, bool overflowed) const;

  // Returns whether the learning rate is rising as it does in a range test.
  [[nodiscard]] bool sweeps() const;

  [[nodiscard]] std::size_t entries() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace firstfault
