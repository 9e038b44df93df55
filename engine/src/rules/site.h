// Wraps one kernel call, and answers the questions that rules ask about its operands.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "firstfault/rules.h"
#include "firstfault/scan.h"

namespace firstfault::rules {

// Returns whether `word` is one of the space-separated `words`.
bool among(std::string_view word, std::string_view words);

// Holds the first three operands of an element-wise kernel at one position, with 0 for those it lacks. They go by
// order, because frameworks agree on that and not on names.
struct Point {
  std::int64_t index = 0;
  double x = 0;
  double y = 0;
  double z = 0;
};

using Test = bool (*)(const Point&);

// Holds the first position that passes a test, and how many do.
struct Matches {
  Point first;
  std::int64_t count = 0;
};

// Sums up the terms of one element of a matrix product.
struct Terms {
  double sum = 0;
  bool zero_times_inf = false;
};

// Scans the operands of one call, and finds where in them the bad value was made.
class Site {
 public:
  explicit Site(const Call& call);

  [[nodiscard]] const Call& call() const { return *call_; }
  // Returns the operation's name, or else the kernel's.
  [[nodiscard]] const std::string& name() const { return call_->op.empty() ? call_->kernel : call_->op; }
  // Returns the name, with the kernel if that is only a part of the operation: "div (inside normalize)".
  [[nodiscard]] ParameterValue subject() const;
  // Tests the kernel's name, which lacks the prefixes "linalg_" and "special_" and the suffix "_ex".
  [[nodiscard]] bool is(std::string_view kernels) const { return among(kernel_, kernels); }
  [[nodiscard]] bool mentions(std::string_view part) const { return kernel_.find(part) != std::string::npos; }

  // Returns the first input that has one of these names.
  [[nodiscard]] const Operand* input(std::string_view names) const;
  [[nodiscard]] std::optional<double> number(std::string_view names) const;
  // Returns the statistics of one of the call's own operands.
  [[nodiscard]] const Stats& stats(const Operand& operand) const;
  // Return the first input that holds a NaN, and the first that holds an infinity.
  [[nodiscard]] const Operand* with_nan() const;
  [[nodiscard]] const Operand* with_inf() const;

  // Returns the first output that is not finite.
  [[nodiscard]] const Operand* result() const { return result_; }
  [[nodiscard]] bool made_nan() const { return result_ != nullptr && stats(*result_).nan > 0; }
  // Returns the type that the result was stored in.
  [[nodiscard]] DType dtype() const;

  // Returns the first position of an element-wise kernel whose NaN, or else Inf, did not come from an operand.
  [[nodiscard]] const std::optional<Point>& origin() const { return origin_; }
  // Finds the positions that pass a test.
  [[nodiscard]] std::optional<Matches> find(Test test) const;
  // Describes a position, and counts those that pass `test`: " at [2, 5] (3 of 64 values)".
  [[nodiscard]] ParameterValue place(const Point& point, Test test = nullptr) const;
  // Returns the terms of a matrix product's first bad element.
  [[nodiscard]] std::optional<Terms> terms() const;

  // Describes the inputs, each as in "self: float32 [4, 8], from -2 to 3, 1 NaN". It is empty if there are none.
  [[nodiscard]] ParameterValue operands() const;

 private:
  [[nodiscard]] Message describe(const Operand& operand) const;
  [[nodiscard]] Point point(std::int64_t index) const;
  [[nodiscard]] std::optional<Point> find_origin() const;

  const Call* call_;
  std::string kernel_;
  std::vector<Stats> input_stats_;
  std::vector<Stats> output_stats_;
  const Operand* result_ = nullptr;
  ArrayView frame_;  // the shape that the operands broadcast to
  std::optional<Point> origin_;
};

// Writes a flat index as a position: "[2, 5]".
std::string position(const ArrayView& array, std::int64_t index);
// Says where an operand was masked, if it is a mask: " (masked at train.py:44)".
Message mask_note(const Operand& operand);
// Returns the largest magnitude among the finite values.
double peak(const Stats& stats);
// Returns the gap between 1 and the next value of the type.
double epsilon(DType dtype);
// Returns whether ordinary values overflow the type, as in float16 and float8. bfloat16 has the range of float32.
bool is_narrow(DType dtype);
// Returns the parameters `dtype`, `largest`, `smallest` and `narrow`.
std::vector<Parameter> limits_of(DType dtype);

}  // namespace firstfault::rules
