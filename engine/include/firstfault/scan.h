// Scans an array in one pass, to find what is not finite and measure what is.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "firstfault/array.h"

namespace firstfault {

// Holds the result of a scan.
struct Stats {
  std::int64_t count = 0;
  std::int64_t nan = 0;
  std::int64_t inf = 0;           // of either sign
  std::int64_t negative_inf = 0;  // the part of `inf` that is -inf
  std::int64_t first_bad = -1;    // row-major position of the first NaN or Inf
  // Over the finite values. With none, `min` and `max` are NaN and `norm` is 0. A norm beyond the largest double,
  // which only float64 values can have, is given as the largest double.
  double min = std::numeric_limits<double>::quiet_NaN();
  double max = std::numeric_limits<double>::quiet_NaN();
  double norm = 0;

  [[nodiscard]] bool bad() const { return nan + inf > 0; }
  // Returns the statistics of this array followed by `later`.
  [[nodiscard]] Stats merged(const Stats& later) const;
};

// Scan one array, or several. `threads` is the most that may be used; 0 means as many as the process may run at once.
// Small inputs use one.
Stats scan(const ArrayView& array, unsigned threads = 1);
void scan_many(std::span<const ArrayView> arrays, std::span<Stats> results, unsigned threads = 1);

// Computes each array's L2 norm, or NaN for an array that holds a NaN or an Inf. This is the check of every healthy
// step. It is good to 1e-4, is finite for every finite input, and allocates nothing unless it starts threads.
void checked_norms(std::span<const ArrayView> arrays, std::span<double> norms, unsigned threads = 1);

}  // namespace firstfault
