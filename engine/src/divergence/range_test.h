// Recognises the learning rates of a range test, which raises the rate until the loss blows up.
#pragma once

#include <cmath>
#include <cstdint>

namespace firstfault {

// Follows the learning rate. A range test multiplies the rate by one factor again and again, or adds to it until it
// passes 1. A warm-up adds to it and stays far below 1, and a schedule stops raising it.
class RangeTest {
 public:
  void add(double rate) {
    ++held_;
    if (std::isnan(rate) || rate == last_) return;
    if (rate > last_ && last_ > 0) {
      const double growth = std::log(rate / last_);
      const bool is_same_factor = std::abs(growth - growth_) <= kTolerance * growth;
      if (!is_same_factor) first_ = last_;
      factors_ = is_same_factor ? factors_ + 1 : 1;
      growth_ = growth;
      ++rises_;
    } else {
      factors_ = rises_ = 0;
      growth_ = 0;
    }
    last_ = rate;
    period_ = held_;
    held_ = 0;
  }

  [[nodiscard]] bool is_going() const {
    const bool multiplies = factors_ >= kFewestRises && last_ >= kLeastSpan * first_;
    return held_ <= period_ && (multiplies || (rises_ >= kFewestRises && last_ >= 1));
  }

 private:
  static constexpr double kTolerance = 0.02;
  static constexpr double kLeastSpan = 30;
  static constexpr std::int64_t kFewestRises = 3;

  double last_ = 0;
  double first_ = 0;   // the rate before the present run of equal factors
  double growth_ = 0;  // the logarithm of the last factor
  std::int64_t factors_ = 0;
  std::int64_t rises_ = 0;
  std::int64_t held_ = 0;    // steps since the rate changed
  std::int64_t period_ = 0;  // steps between its last two changes
};

}  // namespace firstfault
