// Implements server optimizers, which move the global model along its difference from a round's aggregate.
#pragma once

#include "firstfault/aggregate.h"

namespace firstfault::aggregation {

enum class Optimizer : std::uint8_t { momentum, adam, yogi, adagrad };

// Chooses the server optimizer and its settings.
struct ServerSettings {
  Optimizer optimizer = Optimizer::momentum;
  double rate = 1;
  double beta1 = 0.9;  // the momentum
  double beta2 = 0.99;
  double tau = 1e-3;
  std::int64_t round = 1;  // counted from 1
  unsigned threads = 1;
};

// Says whether a server step was taken, and which tensors it only averaged.
struct ServerOutcome {
  std::optional<Problem> invalid;   // if set, nothing was written
  std::vector<std::size_t> spared;  // tensors of unknown role that were taken for statistics
};

// Returns how many float64 values of state a tensor needs. They start as zeros.
std::int64_t state_size(Optimizer optimizer, const Tensor& tensor);

// Turns `results` from the round's aggregate into the next model, copies that to each tensor's `model`, and advances
// `state`. All three are writable and row-major.
ServerOutcome server_step(std::span<const Tensor> tensors, const ServerSettings& settings,
                          std::span<const ArrayView> results, std::span<const ArrayView> state);

}  // namespace firstfault::aggregation
