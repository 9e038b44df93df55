// One call, with the questions that rules ask about its operands.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "firstfault/rules.h"
#include "firstfault/scan.h"

namespace firstfault::rules {

// Whether `word` is one of the space-separated `words`.
bool among(std::string_view word, std::string_view words);

// The first three operands of an element-wise kernel at one position; 0 for those it does not have. They go by
// order, because frameworks agree on that and not on names.
struct Point {
  std::int64_t index = 0;
  double x = 0;
  double y = 0;
  double z = 0;
};

using Test = bool (*)(const Point&);

struct Matches {
  Point first;
  std::int64_t count = 0;
};

// The terms of one element of a matrix product.
struct Terms {
  double sum = 0;
  bool zero_times_inf = false;
};

class Site {
 public:
  explicit Site(const Call& call);

  [[nodiscard]] const Call& call() const { return *call_; }
  // What to call the operation in a sentence.
  [[nodiscard]] const std::string& name() const { return call_->op.empty() ? call_->kernel : call_->op; }
  // The same with the kernel, where that is only a part of the operation: "div (inside normalize)".
  [[nodiscard]] std::string subject() const;
  // Kernels are named without the prefixes "linalg_" and "special_" and the suffix "_ex".
  [[nodiscard]] bool is(std::string_view kernels) const { return among(kernel_, kernels); }
  [[nodiscard]] bool mentions(std::string_view part) const { return kernel_.find(part) != std::string::npos; }

  // The first input that has one of these names.
  [[nodiscard]] const Operand* input(std::string_view names) const;
  [[nodiscard]] std::optional<double> number(std::string_view names) const;
  // `operand` is one of the call's own.
  [[nodiscard]] const Stats& stats(const Operand& operand) const;
  // The first input that holds a NaN, and the first that holds an infinity.
  [[nodiscard]] const Operand* with_nan() const;
  [[nodiscard]] const Operand* with_inf() const;

  // The first output that is not finite.
  [[nodiscard]] const Operand* result() const { return result_; }
  [[nodiscard]] bool made_nan() const { return result_ != nullptr && stats(*result_).nan > 0; }
  // The type that the result was stored in.
  [[nodiscard]] DType dtype() const;

  // For an element-wise kernel, the first position whose NaN, or else Inf, was not handed down by an operand.
  [[nodiscard]] const std::optional<Point>& birth() const { return birth_; }
  [[nodiscard]] std::optional<Matches> find(Test test) const;
  // "at [2, 5] (3 of 64 values)", counting the positions that pass `test`.
  [[nodiscard]] std::string place(const Point& point, Test test) const;
  // For a matrix product, the terms of its first bad element.
  [[nodiscard]] std::optional<Terms> terms() const;

  // "self: float32 [4, 8], from -2 to 3, 1 NaN"
  [[nodiscard]] std::string describe(const Operand& operand) const;
  [[nodiscard]] std::string operands() const;

 private:
  [[nodiscard]] Point point(std::int64_t index) const;
  [[nodiscard]] std::optional<Point> find_birth() const;

  const Call* call_;
  std::string kernel_;
  std::vector<Stats> input_stats_;
  std::vector<Stats> output_stats_;
  const Operand* result_ = nullptr;
  ArrayView frame_;  // the shape that the operands broadcast to
  std::optional<Point> birth_;
};

// "[2, 5]"
std::string position(const ArrayView& array, std::int64_t index);
// " (masked at train.py:44)", or nothing for an operand that is no mask.
std::string mask_note(const Operand& operand);
// The largest magnitude among the finite values.
double peak(const Stats& stats);
// The gap between 1 and the next value of the type.
double epsilon(DType dtype);
// float16 and the float8 types, which ordinary values overflow. bfloat16 has the range of float32.
bool is_narrow(DType dtype);
// "the largest float16 is 65,504"
std::string limit_of(DType dtype);

}  // namespace firstfault::rules
