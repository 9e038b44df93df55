// Clips by norm, correctly for every finite input. Its steps are public for arrays that are not all in host memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "firstfault/array.h"

namespace firstfault {

// Holds fraction * 2^exponent. The norm of finite values, and the factor that clips them, can lie far outside a double.
class Magnitude {
 public:
  Magnitude() = default;
  // Makes value * 2^exponent. `value` is not negative. It may be NaN or Inf, to stand for the norm of an array that
  // holds one.
  explicit Magnitude(double value, std::int64_t exponent = 0);
  // Returns pivot * sum^(1/p): the p-norm of values whose |value / pivot|^p add up to `sum`.
  static Magnitude from_powers(Magnitude pivot, double sum, double p);

  [[nodiscard]] double fraction() const { return fraction_; }  // in [0.5, 1), unless it is 0, NaN or Inf
  [[nodiscard]] std::int64_t exponent() const { return exponent_; }
  [[nodiscard]] bool finite() const;
  // Returns the nearest double, and the largest for a finite number beyond that.
  [[nodiscard]] double value() const;
  // Compares two finite numbers.
  bool operator<(const Magnitude& other) const;

 private:
  double fraction_ = 0;
  std::int64_t exponent_ = 0;
};

// Computes each array's p-norm. `p` is any number but NaN: +inf and -inf give the greatest and least size, and 0 counts
// what is not zero. An array with a NaN gets NaN, one with an Inf gets Inf and an empty one 0. `threads` is as for
// `scan`. These functions throw std::invalid_argument, before they write anything, for an array of integers or a number
// outside its stated range.
void p_norms(std::span<const ArrayView> arrays, double p, std::span<Magnitude> norms, unsigned threads = 1);

// Returns the p-norm of the norms of arrays that are not empty.
Magnitude total_norm(std::span<const Magnitude> norms, double p);

// Returns max_norm / norm, or nothing if the norm is within the limit or is not finite. `max_norm` is 0 or more.
std::optional<Magnitude> clip_factor(Magnitude norm, double max_norm);

// Multiplies finite arrays in place by a factor of at most 1. Their memory must be writable and must not overlap,
// except by broadcasting.
void scale(std::span<const ArrayView> arrays, Magnitude factor, unsigned threads = 1);

// Clips the arrays in place to a total norm of `max_norm`, and returns the norm that they had.
Magnitude clip_norm(std::span<const ArrayView> arrays, double max_norm, double p = 2, unsigned threads = 1);

}  // namespace firstfault
