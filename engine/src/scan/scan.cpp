#include "firstfault/scan.h"

#include <cmath>
#include <stdexcept>

#include "scan/kernel.h"
#include "scan/pieces.h"
#include "scan/wide_sum.h"
#include "simd/dispatch.h"

namespace firstfault {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargest = std::numeric_limits<double>::max();

class Kernels {
 public:
  const ScanKernel& operator[](DType dtype) const {
    return is_float(dtype) ? floats_[static_cast<int>(dtype)] : integer_scan_kernel(dtype);
  }

 private:
  const ScanKernel* floats_ = with_isa([](auto isa) { return scan_kernels<isa()>(); });
};

struct Tally {
  std::int64_t nan = 0, inf = 0, negative_inf = 0;
  std::int64_t first_bad = -1;  // in the order of the layout
  double min = kInfinity, max = -kInfinity;
  WideSum squares;

  template <class Counts>
  void add_counts(const Counts& other) {
    nan += other.nan;
    inf += other.inf;
    negative_inf += other.negative_inf;
    min = std::min(min, other.min);
    max = std::max(max, other.max);
  }

  void merge(const Tally& later) {
    add_counts(later);
    squares.merge(later.squares);
    if (first_bad < 0) first_bad = later.first_bad;
  }
};

Tally tally_piece(const ScanKernel& kernel, const Layout& layout, std::int64_t begin, std::int64_t end) {
  Tally tally;
  layout.read(begin, end, [&](const std::byte* data, std::int64_t count) {
    const RunStats run = kernel.measure(data, count);
    tally.add_counts(run);
    tally.squares.add(run.squares, run.exponent);
    if (tally.first_bad < 0 && run.nan + run.inf > 0) {
      tally.first_bad = begin + static_cast<std::int64_t>(kernel.find_bad(data, count));
    }
    begin += count;
  });
  return tally;
}

Stats stats_of(const Layout& layout, const Tally& tally) {
  const std::int64_t repeats = layout.repeats();
  Stats stats{layout.count() * repeats, tally.nan * repeats, tally.inf * repeats, tally.negative_inf * repeats,
              tally.first_bad};
  if (tally.min > tally.max) return stats;
  stats.min = tally.min;
  stats.max = tally.max;
  const double root = std::sqrt(tally.squares.scaled() * static_cast<double>(repeats));
  stats.norm = std::min(std::ldexp(root, tally.squares.exponent() / 2), kLargest);
  return stats;
}

// Does as `scan_many`, but `first_bad` is in the order of memory.
void scan_in_memory_order(std::span<const ArrayView> arrays, std::span<Stats> results, unsigned threads) {
  const Kernels kernels;
  reduce_pieces<Tally>(
      arrays, threads,
      [&](std::size_t, const Layout& layout, std::int64_t begin, std::int64_t end) {
        return tally_piece(kernels[layout.dtype()], layout, begin, end);
      },
      [&](std::size_t array, const Layout& layout, const Tally& tally) { results[array] = stats_of(layout, tally); });
}

Stats scan_in_memory_order(const ArrayView& array, unsigned threads) {
  Stats stats;
  scan_in_memory_order({&array, 1}, {&stats, 1}, threads);
  return stats;
}

// Finds the row-major position of the first bad value of an array that has one. Halving each axis in turn reads about
// as much as one more scan, and in the order of memory, where a walk in row-major order would miss the cache every
// time.
std::int64_t locate_first_bad(ArrayView array, unsigned threads) {
  std::int64_t position = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    std::int64_t candidates = array.shape[axis];
    position *= candidates;
    while (candidates > 1) {
      const std::int64_t half = array.shape[axis] = candidates / 2;
      if (scan_in_memory_order(array, threads).bad()) {
        candidates = half;
      } else {
        array.data = static_cast<const std::byte*>(array.data) + half * array.strides[axis];
        position += half;
        candidates -= half;
      }
    }
    array.shape[axis] = 1;
  }
  return position;
}

struct RoughSum {
  double value = 0;
  void merge(RoughSum other) { value += other.value; }
};

// Returns whether a sum of squares is finite, and large enough that what underflowed cannot matter.
bool trustworthy(double squares, const Layout& layout) {
  const double least = layout.dtype() == DType::float64 ? 0x1p-1000 : 0x1p-126;
  return squares < 0x1p900 && squares >= least * static_cast<double>(layout.count());
}

[[gnu::noinline]] double careful_norm(const ArrayView& array, unsigned threads) {
  const Stats stats = scan_in_memory_order(array, threads);
  return stats.bad() ? std::numeric_limits<double>::quiet_NaN() : stats.norm;
}

void require_same_size(std::size_t arrays, std::size_t results) {
  if (arrays != results) throw std::invalid_argument("there must be one result for each array");
}

}  // namespace

Stats Stats::merged(const Stats& later) const {
  Stats both{count + later.count, nan + later.nan, inf + later.inf, negative_inf + later.negative_inf, first_bad};
  if (first_bad < 0 && later.first_bad >= 0) both.first_bad = count + later.first_bad;
  const DefaultFloatMode mode;
  both.min = std::fmin(min, later.min);
  both.max = std::fmax(max, later.max);
  both.norm = std::min(std::hypot(norm, later.norm), kLargest);
  return both;
}

Stats scan(const ArrayView& array, unsigned threads) {
  Stats stats;
  scan_many({&array, 1}, {&stats, 1}, threads);
  return stats;
}

void scan_many(std::span<const ArrayView> arrays, std::span<Stats> results, unsigned threads) {
  require_same_size(arrays.size(), results.size());
  scan_in_memory_order(arrays, results, threads);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (results[i].bad() && !Layout(arrays[i]).row_major()) results[i].first_bad = locate_first_bad(arrays[i], threads);
  }
}

void checked_norms(std::span<const ArrayView> arrays, std::span<double> norms, unsigned threads) {
  require_same_size(arrays.size(), norms.size());
  const Kernels kernels;
  reduce_pieces<RoughSum>(
      arrays, threads,
      [&](std::size_t, const Layout& layout, std::int64_t begin, std::int64_t end) {
        const auto squares = kernels[layout.dtype()].rough_squares;
        RoughSum sum;
        layout.read(begin, end, [&](const std::byte* data, std::int64_t count) { sum.value += squares(data, count); });
        return sum;
      },
      [&](std::size_t array, const Layout& layout, RoughSum sum) {
        norms[array] = trustworthy(sum.value, layout) ? std::sqrt(sum.value * static_cast<double>(layout.repeats()))
                                                      : careful_norm(arrays[array], threads);
      });
}

}  // namespace firstfault
