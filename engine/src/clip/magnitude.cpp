#include <algorithm>
#include <cmath>
#include <limits>

#include "firstfault/clip.h"
#include "simd/float_mode.h"

namespace firstfault {

Magnitude::Magnitude(double value, std::int64_t exponent) {
  const DefaultFloatMode mode;
  int own = 0;
  fraction_ = std::frexp(value, &own);
  if (fraction_ != 0 && finite()) exponent_ = exponent + own;
}

Magnitude Magnitude::from_powers(Magnitude pivot, double sum, double p) {
  const DefaultFloatMode mode;
  if (pivot.fraction_ == 0 || !pivot.finite()) return pivot;
  const double root = p == 2 ? std::sqrt(sum) : std::pow(sum, 1 / p);
  if (std::isnormal(root)) {
    const Magnitude factor(root);
    return Magnitude(pivot.fraction_ * factor.fraction_, pivot.exponent_ + factor.exponent_);
  }
  // Only a p near 0 gets here. A norm past this limit scales every double to 0, or none at all.
  constexpr double kLimit = 0x1p40;
  const double bits = std::clamp(std::log2(sum) / p, -kLimit, kLimit);
  const double whole = std::floor(bits);
  return Magnitude(pivot.fraction_ * std::exp2(bits - whole), pivot.exponent_ + static_cast<std::int64_t>(whole));
}

bool Magnitude::finite() const { return std::isfinite(fraction_); }

double Magnitude::value() const {
  using Limits = std::numeric_limits<double>;
  if (exponent_ > Limits::max_exponent) return Limits::max();
  const DefaultFloatMode mode;
  return std::ldexp(fraction_, static_cast<int>(std::max<std::int64_t>(exponent_, 2 * Limits::min_exponent)));
}

bool Magnitude::operator<(const Magnitude& other) const {
  if (fraction_ == 0 || other.fraction_ == 0 || exponent_ == other.exponent_) return fraction_ < other.fraction_;
  return exponent_ < other.exponent_;
}

}  // namespace firstfault
