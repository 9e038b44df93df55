// Declares the loops of aggregation. A row is one update's values for a block of a tensor, side by side, and every
// `count` is a multiple of kGrain.
#pragma once

#include <cstddef>
#include <cstdint>

#include "firstfault/isa.h"

namespace firstfault::aggregation {

constexpr std::size_t kGrain = 64;

// Points to `size` rows of `count` values.
struct Rows {
  const std::byte* const* data;
  std::size_t size, count;
};

// Names two ranks that a sorting network puts in order.
struct Comparator {
  std::uint32_t low, high;
};

// Sorts each column, far enough to average `kept` values from rank `first` on.
struct Network {
  const Comparator* comparators;
  std::size_t size, first, kept;
  double share, total;  // a power of two below 1 / kept, and its product with kept
};

// Holds the loops for one element type. A "rough gap" is a sum of squared differences with no care taken: it may
// overflow or underflow, and is not finite if either row holds a value that is not.
struct RowKernel {
  void (*widen)(const std::byte* row, std::size_t count, double* values);
  // Returns whether all that it wrote is finite.
  bool (*narrow)(const double* values, std::size_t count, std::byte* row);
  // The shares are positive, and add up to `total`, which is below 1. Adds to `ring` the rough gap between each row
  // and the one before it, which for the first is the last. `result`, which may be null, is fetched into the cache.
  void (*mean)(Rows rows, const double* shares, double total, double* values, double* ring, const std::byte* result);
  // `room` has kGrain doubles for each row.
  void (*middle)(Rows rows, const Network& network, std::byte* room, double* values);
  void (*rough_gaps)(const std::byte* row, Rows others, double* gaps);
  // mean = mean * keep + row * take, where the two add up to 1.
  void (*blend)(const std::byte* row, std::size_t count, double keep, double take, double* mean);
};

// Indexed by `DType`, for the float types.
template <Isa isa>
const RowKernel* row_kernels();

// Holds a server optimizer's constants. With `change` = mean - model:
//   first = beta1 * first + gain * change
//   second^2 = beta2 * second^2 + square_gain * change^2, where for Yogi the last term has the sign that closes the gap
struct StepRule {
  bool adaptive, yogi;
  double rate, beta1, gain, beta2, square_gain, tau;
};

// Holds the loops over values that are already doubles.
struct WideKernel {
  // Returns the sum of ((a * before - b * before) * after)^2 over the places where both are finite.
  double (*gap)(const double* a, const double* b, std::size_t count, double before, double after);
  // Replaces `mean` with the next model.
  void (*step)(const StepRule& rule, const double* model, std::size_t count, double* mean, double* first,
               double* second);
};

template <Isa isa>
const WideKernel* wide_kernel();

}  // namespace firstfault::aggregation
