// Sums beyond the range of a double.
#pragma once

#include <cmath>

namespace firstfault {

// Holds a sum of terms that are not negative, with more range than a double and no drift over many terms. Not long
// double, which is a plain double on some platforms and emulated on others.
class WideSum {
 public:
  // Adds term * 2^exponent.
  void add(double term, int exponent = 0) {
    if (term == 0) return;
    if (exponent != exponent_) [[unlikely]] {
      if (sum_ == 0 || exponent > exponent_) {
        sum_ = std::ldexp(sum_, exponent_ - exponent);
        lost_ = std::ldexp(lost_, exponent_ - exponent);
        exponent_ = exponent;
      }
      term = std::ldexp(term, exponent - exponent_);
    }
    const double next = sum_ + term;
    lost_ += sum_ >= term ? (sum_ - next) + term : (term - next) + sum_;
    sum_ = next;
  }
  void merge(const WideSum& other) { add(other.scaled(), other.exponent_); }

  // The sum is scaled() * 2^exponent().
  [[nodiscard]] double scaled() const { return sum_ + lost_; }
  [[nodiscard]] int exponent() const { return exponent_; }

 private:
  double sum_ = 0;
  double lost_ = 0;
  int exponent_ = 0;
};

}  // namespace firstfault
