#include <algorithm>
#include <limits>
#include <stdexcept>

#include "aggregate/integers.h"
#include "aggregate/validate.h"
#include "firstfault/aggregate_running.h"
#include "simd/float_mode.h"

namespace firstfault::aggregation {
namespace {

// Totals stay below 2^62, so that their product with the difference of two int64 values fits 128 bits.
constexpr int kTopBit = 61;

// A share that underflowed to 0 would turn a mask's -inf into NaN.
double share_of(double part, double whole) { return std::max(part / whole, std::numeric_limits<double>::denorm_min()); }

}  // namespace

RunningMean::RunningMean(std::vector<Tensor> tensors, unsigned threads)
    : tensors_(std::move(tensors)), threads_(threads) {}

void RunningMean::start(const Update& update) {
  std::vector<Sums> sums(tensors_.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i].form = update.arrays[i];
    sums[i].form.data = nullptr;
    const auto count = static_cast<std::size_t>(sums[i].form.count());
    if (is_float(sums[i].form.dtype)) {
      sums[i].mean.resize((count + kGrain - 1) / kGrain * kGrain);
    } else {
      sums[i].first.resize(count);
      sums[i].offsets.resize(count);
    }
  }
  sums_ = std::move(sums);
  exponent_ = std::ilogb(update.weight) - kTopBit;
}

// Returns the weight in units that can hold the new total.
double RunningMean::make_room(double weight) {
  int shift = std::max(0, std::ilogb(weight) - exponent_ - kTopBit);
  if (std::ilogb(std::ldexp(total_, -shift) + std::ldexp(weight, -exponent_ - shift)) > kTopBit) ++shift;
  if (shift > 0) {
    exponent_ += shift;
    total_ = std::ldexp(total_, -shift);
    whole_total_ = shift > kTopBit + 1 ? 0 : whole_total_ >> shift;
    for (Sums& sums : sums_) {
      for (__int128_t& offset : sums.offsets) offset = whole_total_ == 0 ? 0 : offset >> shift;
    }
  }
  return std::ldexp(weight, -exponent_);
}

std::optional<Problem> RunningMean::add(const Update& update) {
  const DefaultFloatMode mode;
  require_fit(tensors_, update.arrays);
  for (std::size_t i = 0; i < sums_.size(); ++i) require_alike(update.arrays[i], sums_[i].form);
  // A pass of its own, as what has been blended in cannot be taken out again.
  if (auto problem = inspect(tensors_, update, threads_).problem) return problem;
  if (update.weight == 0) return std::nullopt;

  const bool first = empty();
  if (first) start(update);
  const double weight = make_room(update.weight);
  const std::int64_t whole = std::llround(weight);
  const double keep = share_of(total_, total_ + weight), take = share_of(weight, total_ + weight);
  Table(std::array{std::span(update.arrays)}, threads_).sweep([&](const Block& block) {
    Sums& sums = sums_[block.tensor];
    const std::byte* row = block.rows.data[0];
    if (is_float(block.dtype)) {
      double* mean = sums.mean.data() + block.begin;
      return first ? block.kernel().widen(row, block.rows.count, mean)
                   : block.kernel().blend(row, block.rows.count, keep, take, mean);
    }
    for (std::size_t i = 0; i < block.count; ++i) {
      const std::int64_t value = read_integer(block.dtype, row, i);
      if (first) sums.first[block.begin + i] = value;
      sums.offsets[block.begin + i] += (__int128_t{value} - sums.first[block.begin + i]) * whole;
    }
  });
  total_ += weight;
  whole_total_ += whole;
  return std::nullopt;
}

std::optional<Problem> RunningMean::finish(std::span<const ArrayView> results) const {
  const DefaultFloatMode mode;
  if (empty()) throw std::invalid_argument("the mean has no weight");
  require_fit(tensors_, results);
  for (std::size_t i = 0; i < sums_.size(); ++i) require_result(results[i], sums_[i].form);
  Table(std::array{results}, threads_).sweep([&](const Block& block) {
    const Sums& sums = sums_[block.tensor];
    std::byte* to = block.place(results[block.tensor]);
    if (is_float(block.dtype)) {
      std::copy_n(sums.mean.data() + block.begin, block.rows.count, block.scratch.values.data());
      block.narrow(block.scratch.values, to);
      return;
    }
    for (std::size_t i = 0; i < block.count; ++i) {
      using Limits = std::numeric_limits<std::int64_t>;
      const __int128_t mean = rounded(sums.first[block.begin + i], sums.offsets[block.begin + i], whole_total_);
      write_integer(block.dtype, to, i,
                    static_cast<std::int64_t>(std::clamp<__int128_t>(mean, Limits::min(), Limits::max())));
    }
  });
  std::vector<Stats> stats(results.size());
  scan_many(results, stats, threads_);
  for (std::size_t i = 0; i < stats.size(); ++i) {
    // A blend lies between its two values, so an infinity can only be one that an update was allowed to hold.
    if (auto problem = check_tensor(tensors_, i, stats[i], true)) return problem;
  }
  return std::nullopt;
}

}  // namespace firstfault::aggregation
