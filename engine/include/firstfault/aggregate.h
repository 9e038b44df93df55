// Aggregates a federated round: checks every update, leaves out the bad ones, and cannot overflow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "firstfault/array.h"
#include "firstfault/message.h"
#include "firstfault/scan.h"

namespace firstfault::aggregation {

// Says how a tensor is aggregated. A statistic is averaged but never extrapolated, and a variance is a statistic that
// cannot be negative. Integers are treated as statistics whatever their role.
enum class TensorRole : std::uint8_t { unknown, parameter, statistic, variance };

// Reads a tensor's role from a PyTorch, Keras or Flax name. It is never `unknown`.
TensorRole role_from_name(std::string_view name);

// Describes one tensor of the model.
struct Tensor {
  std::string name;
  TensorRole role = TensorRole::unknown;
  std::optional<ArrayView> model;  // its values in the global model, which tell a mask from an overflow
};

// Holds one array for each `Tensor`, in their order. Functions throw std::invalid_argument if shapes or types disagree.
struct Update {
  std::vector<ArrayView> arrays;
  double weight = 1;
};

enum class Defect : std::uint8_t { nan, inf, state, weight };

// Says what is wrong with an update or a result.
struct Problem {
  Defect defect;
  std::optional<std::size_t> tensor;
  Message message;
};

// Holds the problem of one update, if any, and the statistics of all its values.
struct Inspection {
  std::optional<Problem> problem;
  Stats stats;
};

// Checks one update by itself. `threads` is everywhere the most that may be used, with 0 for no limit, and never
// changes a result.
Inspection inspect(std::span<const Tensor> tensors, const Update& update, unsigned threads = 1);

enum class Method : std::uint8_t { mean, median, trimmed_mean, krum, similarity };

// Chooses the method of aggregation and its settings.
struct Options {
  Method method = Method::mean;
  double trim = 0.2;          // the share that a trimmed mean cuts from each end
  std::size_t malicious = 0;  // how many updates Krum should withstand
  std::size_t select = 1;     // how many it averages
  unsigned threads = 1;
};

// Names an update that was left out, and why.
struct Rejection {
  std::size_t update;
  Problem problem;
};

// Names a valid update that lies far from the others.
struct Outlier {
  std::size_t update;
  Message message;
};

// Says what became of each update in a round.
struct Outcome {
  std::vector<Rejection> rejected;
  std::vector<Outlier> outliers;
  std::vector<std::size_t> used;   // empty, with no result, if no update is valid or their weights are all zero
  std::optional<Problem> invalid;  // what is wrong with the result
};

// Checks the updates and combines the valid ones. `results` are writable, row-major, and of the updates' shapes and
// types. With none, the updates are only checked.
Outcome aggregate(std::span<const Tensor> tensors, std::span<const Update> updates, const Options& options,
                  std::span<const ArrayView> results);

// Copies an array's values. `to` is writable, row-major, and of the same shape and type.
void copy_array(const ArrayView& from, const ArrayView& to);

}  // namespace firstfault::aggregation
