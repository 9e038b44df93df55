#include "rules/site.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace firstfault::rules {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

constexpr std::string_view kElementWise =
    "add sub rsub mul div true_divide floor_divide reciprocal fmod remainder addcdiv addcmul lerp square pow ldexp "
    "hypot sqrt rsqrt log log2 log10 log1p xlogy xlog1py entr logit exp exp2 expm1 sinh cosh i0 i1 erfcx sin cos tan "
    "acos asin acosh atanh erfinv ndtri lgamma gammaln digamma polygamma silu gelu mish hardswish to_copy copy cast";

std::string plain_name(std::string_view kernel) {
  for (const std::string_view prefix : {"linalg_", "special_"}) {
    if (kernel.starts_with(prefix)) kernel.remove_prefix(prefix.size());
  }
  if (kernel.ends_with("_ex")) kernel.remove_suffix(3);
  return std::string(kernel);
}

std::span<const std::int64_t> sizes(const ArrayView& array) {
  return {array.shape.data(), static_cast<std::size_t>(array.rank)};
}

// Returns the element of `array` that broadcasts to a position of `frame`, or NaN if the shapes do not fit.
double broadcast(const ArrayView& array, const ArrayView& frame, std::int64_t index) {
  if (array.rank > frame.rank) return kNaN;
  std::int64_t own = 0;
  std::int64_t step = 1;
  for (int axis = array.rank - 1, outer = frame.rank - 1; axis >= 0; --axis, --outer) {
    if (array.shape[axis] != 1) {
      if (array.shape[axis] != frame.shape[outer]) return kNaN;
      own += index % frame.shape[outer] * step;
      step *= array.shape[axis];
    }
    index /= frame.shape[outer];
  }
  return array.at(own);
}

}  // namespace

bool among(std::string_view word, std::string_view words) {
  while (!words.empty()) {
    const std::size_t end = std::min(words.find(' '), words.size());
    if (words.substr(0, end) == word) return true;
    words.remove_prefix(std::min(end + 1, words.size()));
  }
  return false;
}

Site::Site(const Call& call) : call_(&call), kernel_(plain_name(call.kernel)) {
  for (const Operand& operand : call.inputs) input_stats_.push_back(scan(operand.array));
  for (const Operand& operand : call.outputs) {
    output_stats_.push_back(scan(operand.array));
    if (result_ == nullptr && output_stats_.back().bad()) result_ = &operand;
  }
  if (!call.inputs.empty()) frame_ = call.inputs[0].array;
  if (call.inputs.size() > 1 && call.inputs[1].array.count() > frame_.count()) frame_ = call.inputs[1].array;
  if (!call.outputs.empty() && is(kElementWise)) frame_ = call.outputs[0].array;
  if (result_ != nullptr && result_ == call.outputs.data() && !call.inputs.empty() && is(kElementWise)) {
    origin_ = find_origin();
  }
}

ParameterValue Site::subject() const {
  const bool same = call_->op.empty() || kernel_.empty() || call_->op.find(kernel_) != std::string::npos;
  if (same) return name();
  return Message{"rules.inner_kernel", {{"kernel", kernel_}, {"op", call_->op}}};
}

const Operand* Site::input(std::string_view names) const {
  const auto found = std::ranges::find_if(call_->inputs, [&](const Operand& one) { return among(one.name, names); });
  return found == call_->inputs.end() ? nullptr : &*found;
}

std::optional<double> Site::number(std::string_view names) const {
  const Operand* operand = input(names);
  if (operand == nullptr || operand->array.count() != 1) return std::nullopt;
  return operand->array.at(0);
}

const Stats& Site::stats(const Operand& operand) const {
  for (std::size_t i = 0; i < input_stats_.size(); ++i) {
    if (&call_->inputs[i] == &operand) return input_stats_[i];
  }
  return output_stats_.at(&operand - call_->outputs.data());
}

const Operand* Site::with_nan() const {
  for (const Operand& operand : call_->inputs) {
    if (stats(operand).nan > 0) return &operand;
  }
  return nullptr;
}

const Operand* Site::with_inf() const {
  for (const Operand& operand : call_->inputs) {
    // An infinite order or bound is a setting, not a value that is computed with.
    const bool setting = operand.literal && among(operand.name, "p ord min max min_val max_val threshold");
    if (stats(operand).inf > 0 && !setting) return &operand;
  }
  return nullptr;
}

DType Site::dtype() const { return result_ != nullptr ? result_->array.dtype : frame_.dtype; }

Point Site::point(std::int64_t index) const {
  const auto operand = [&](std::size_t which) {
    return which < call_->inputs.size() ? broadcast(call_->inputs[which].array, frame_, index) : 0.0;
  };
  // A copy overwrites its first operand, whose old values mean nothing.
  if (kernel_ == "copy") return {index, operand(1)};
  return {index, operand(0), operand(1), operand(2)};
}

std::optional<Point> Site::find_origin() const {
  const Stats& found = stats(*result_);
  std::optional<Point> first_inf;
  for (std::int64_t index = found.first_bad; index < found.count; ++index) {
    const double value = frame_.at(index);
    if (std::isfinite(value) || (first_inf && std::isinf(value))) continue;
    const Point at = point(index);
    if (std::isnan(at.x) || std::isnan(at.y) || std::isnan(at.z)) continue;
    if (std::isnan(value)) return at;
    if (std::isinf(at.x) || std::isinf(at.y) || std::isinf(at.z)) continue;
    first_inf = at;
    if (found.nan == 0) break;
  }
  return first_inf;
}

std::optional<Matches> Site::find(Test test) const {
  if (call_->inputs.empty()) return std::nullopt;
  Matches matches;
  for (std::int64_t index = 0, count = frame_.count(); index < count; ++index) {
    const Point at = point(index);
    if (test(at) && matches.count++ == 0) matches.first = at;
  }
  return matches.count > 0 ? std::optional(matches) : std::nullopt;
}

ParameterValue Site::place(const Point& point, Test test) const {
  if (frame_.count() == 1) return "";
  const std::optional<Matches> matches = test != nullptr ? find(test) : std::nullopt;
  return Message{"rules.place",
                 {{"position", position(frame_, point.index)},
                  {"count", matches ? ParameterValue(matches->count) : ParameterValue()},
                  {"total", frame_.count()}}};
}

std::optional<Terms> Site::terms() const {
  const std::size_t first = is("addmm baddbmm") ? 1 : 0;
  if (result_ == nullptr || !is("mm bmm addmm baddbmm") || call_->inputs.size() < first + 2) return std::nullopt;
  const ArrayView& left = call_->inputs[first].array;
  const ArrayView& right = call_->inputs[first + 1].array;
  if (left.rank < 2 || right.rank != left.rank || left.count() == 0) return std::nullopt;
  const std::int64_t rows = left.shape[left.rank - 2];
  const std::int64_t inner = left.shape[left.rank - 1];
  const std::int64_t columns = right.shape[right.rank - 1];
  const ArrayView& product = result_->array;
  if (right.shape[right.rank - 2] != inner || product.count() * inner != left.count() * columns) return std::nullopt;
  if (right.count() * rows != left.count() * columns) return std::nullopt;

  std::int64_t index = stats(*result_).first_bad;
  while (made_nan() && !std::isnan(product.at(index))) ++index;
  const std::int64_t row = index / columns;
  Terms terms;
  for (std::int64_t k = 0; k < inner; ++k) {
    const double a = left.at(row * inner + k);
    const double b = right.at((row / rows * inner + k) * columns + index % columns);
    terms.zero_times_inf |= (a == 0 && std::isinf(b)) || (b == 0 && std::isinf(a));
    terms.sum += a * b;
  }
  terms.sum *= number("alpha").value_or(1);
  const double beta = number("beta").value_or(1);
  if (first == 1 && beta != 0) terms.sum += beta * broadcast(call_->inputs[0].array, product, index);
  return terms;
}

Message Site::describe(const Operand& operand) const {
  const ArrayView& array = operand.array;
  const Stats& found = stats(operand);
  if (operand.literal && found.count <= 8) {
    std::vector<ParameterValue> values;
    values.reserve(found.count);
    for (std::int64_t i = 0; i < found.count; ++i) values.emplace_back(array.at(i));
    return {"rules.number_operand", {{"name", operand.name}, {"values", values}, {"list", array.rank > 0}}};
  }
  return {"rules.tensor_operand",
          {{"name", operand.name},
           {"dtype", std::string(info(array.dtype).name)},
           {"shape", bracketed(sizes(array))},
           {"min", when(found.min <= found.max, found.min)},
           {"max", when(found.min < found.max, found.max)},
           {"all", found.count > 1 && !found.bad()},
           {"nan", when(found.nan > 0, found.nan)},
           {"inf", when(found.inf > 0, found.inf)},
           {"mask", mask_note(operand)}}};
}

ParameterValue Site::operands() const {
  constexpr std::int64_t kShown = 8;
  const std::int64_t count = std::ssize(call_->inputs);
  std::vector<ParameterValue> shown(std::min(count, kShown));
  for (std::size_t i = 0; i < shown.size(); ++i) shown[i] = describe(call_->inputs[i]);
  return when(count > 0, Message{"rules.operands", {{"shown", shown}, {"more", when(count > kShown, count - kShown)}}});
}

std::string position(const ArrayView& array, std::int64_t index) {
  std::vector<std::int64_t> coordinates(array.rank);
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    coordinates[axis] = index % array.shape[axis];
    index /= array.shape[axis];
  }
  return bracketed(coordinates);
}

Message mask_note(const Operand& operand) {
  return {"rules.mask_note", {{"is_mask", operand.mask}, {"made_at", operand.made_at}}};
}

double peak(const Stats& stats) { return std::isnan(stats.max) ? 0 : std::max(-stats.min, stats.max); }

double epsilon(DType dtype) {
  switch (dtype) {
    case DType::float64: return 0x1p-52;
    case DType::float16: return 0x1p-10;
    case DType::bfloat16: return 0x1p-7;
    case DType::float8_e4m3fn: return 0x1p-3;
    case DType::float8_e5m2: return 0x1p-2;
    default: return 0x1p-23;
  }
}

bool is_narrow(DType dtype) { return is_float(dtype) && info(dtype).max < 1e30; }

std::vector<Parameter> limits_of(DType dtype) {
  const DTypeInfo& type = info(dtype);
  return {{"dtype", std::string(type.name)},
          {"largest", type.max},
          {"smallest", type.smallest},
          {"narrow", is_narrow(dtype)}};
}

}  // namespace firstfault::rules
