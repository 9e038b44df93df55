// Implements the scan of floats. A run is first measured as if its values were finite and of ordinary size, which keeps
// up with memory. The result shows whether they were; if not, the run is measured again with care while it is still in
// the cache.
#include "scan/kernel.h"

#include "simd/formats.h"

namespace firstfault {
namespace {

constexpr double kInfinity = __builtin_inf();

template <class F>
constexpr bool kIsDouble = F::kSize == sizeof(double);
template <class F>
constexpr bool kIsFloat8 = F::kSize == 1;

// Tracks the least and greatest of finite values, by comparing them.
template <class F>
class ComparedRange {
 public:
  using Real = typename F::Real;
  using Reals = typename F::Reals;

  FIRSTFAULT_INLINE void add(const std::byte* /*data*/, const Reals (&v)[4]) {
    low_ = lesser(lesser(lesser(v[0], v[1]), lesser(v[2], v[3])), low_);
    high_ = greater(greater(greater(v[0], v[1]), greater(v[2], v[3])), high_);
  }
  FIRSTFAULT_INLINE void finish(RunStats& stats) const {
    stats.min = least_of<Real>(low_);
    stats.max = greatest_of<Real>(high_);
  }

 private:
  Reals low_ = Reals{} + static_cast<Real>(kInfinity);
  Reals high_ = -low_;
};

// Tracks the same for narrow types, from their bits, of which more fit in a vector. As integers, the greatest signed is
// the most positive value, the greatest unsigned the most negative, and the least unsigned the nearest to zero of one
// sign.
template <class F>
class BitRange {
 public:
  using Bits = typename F::Bits;
  using Signed = std::make_signed_t<Bits>;

  FIRSTFAULT_INLINE void add(const std::byte* data, const typename F::Reals (& /*values*/)[4]) {
#pragma GCC unroll 2
    for (std::size_t offset = 0; offset < 4 * F::kStep; offset += kWidth) {
      const auto bits = load<Vector<Bits>>(data + offset);
      low_ = lesser(bits, low_);
      high_ = greater(bits, high_);
      signed_high_ = greater(bits_as<Vector<Signed>>(bits), signed_high_);
    }
  }
  FIRSTFAULT_INLINE void finish(RunStats& stats) const {
    const Bits low = least_of<Bits>(low_);
    const Bits high = greatest_of<Bits>(high_);
    const auto signed_high = greatest_of<Signed>(signed_high_);
    const Vector<Bits> ends{static_cast<Signed>(high) < 0 ? high : low,
                            signed_high >= 0 ? static_cast<Bits>(signed_high) : low};
    const auto values = F::read(reinterpret_cast<const std::byte*>(&ends));
    stats.min = values[0];
    stats.max = values[1];
  }

 private:
  Vector<Bits> low_ = ~Vector<Bits>{};
  Vector<Bits> high_{};
  Vector<Signed> signed_high_ = Vector<Signed>{} + static_cast<Signed>(1U << (8 * F::kSize - 1));
};

// `count` is a multiple of four vectors, and not zero.
template <class F>
RunStats measure_hopefully(const std::byte* data, std::size_t count) {
  using Reals = typename F::Reals;
  // So few terms go into a float before it moves to a double that the norm is good to about one float's rounding.
  constexpr std::size_t kBatch = 8;
  // A run of float8 is too few bytes for four streams to get up to speed.
  constexpr bool kInOrder = kIsFloat8<F>;
  std::conditional_t<(F::kSize < 4), BitRange<F>, ComparedRange<F>> range;
  Doubles total{};
  Reals sums[4]{};
  for_each_block<4 * F::kStep, kBatch, kInOrder>(
      data, count / (4 * F::kLanes),
      [&](const std::byte* block) FIRSTFAULT_INLINE_LAMBDA {
        Reals values[4];
        if constexpr (kIsFloat8<F>) {
          Float8Sizes<F>::read(block, values);
        } else {
          read_two<F>(block, values[0], values[1]);
          read_two<F>(block + 2 * F::kStep, values[2], values[3]);
        }
        range.add(block, values);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sums[i] += values[i] * values[i];
      },
      [&]() FIRSTFAULT_INLINE_LAMBDA {
        as_doubles((sums[0] + sums[1]) + (sums[2] + sums[3]), [&](Doubles part, int) { total += part; });
        sums[0] = sums[1] = sums[2] = sums[3] = Reals{};
      });
  RunStats stats{};
  range.finish(stats);
  stats.squares = sum_of<double>(total);
  if constexpr (kIsFloat8<F>) {
    // The bits of a NaN or an Inf lie beyond those of every number, so one would be an end of the range.
    constexpr double kScale = Float8Sizes<F>::kScale;
    stats.squares = __builtin_isfinite(stats.max - stats.min) != 0 ? stats.squares / (kScale * kScale) : kInfinity;
  }
  return stats;
}

// Returns whether the squares were summed with no NaN, no overflow and no underflow that matters, and leave room to add
// more.
template <class F>
bool ordinary(const RunStats& stats) {
  const double largest = greater(-stats.min, stats.max);
  return stats.squares < 0x1p900 && (largest == 0 || largest > (kIsDouble<F> ? 0x1p-400 : 0x1p-45));
}

// Adds values of any kind to `stats`, except for their squares.
template <class F>
void classify(const std::byte* data, std::size_t count, RunStats& stats) {
  using Real = typename F::Real;
  using Reals = typename F::Reals;
  const Reals infinity = Reals{} + static_cast<Real>(kInfinity);
  Reals low = infinity, high = -infinity, numbers{}, infinities{}, negative{};
  for_each_vector<F>(data, count, static_cast<Real>(__builtin_nan("")), [&](Reals v) {
    const Reals size = magnitude(v);
    numbers = size <= infinity ? numbers + 1 : numbers;
    infinities = size == infinity ? infinities + 1 : infinities;
    negative = v == -infinity ? negative + 1 : negative;
    low = lesser(size < infinity ? v : infinity, low);
    high = greater(size < infinity ? v : -infinity, high);
  });
  stats.nan += static_cast<std::int64_t>(count) - static_cast<std::int64_t>(sum_of<Real>(numbers));
  stats.inf += static_cast<std::int64_t>(sum_of<Real>(infinities));
  stats.negative_inf += static_cast<std::int64_t>(sum_of<Real>(negative));
  stats.min = lesser<double>(least_of<Real>(low), stats.min);
  stats.max = greater<double>(greatest_of<Real>(high), stats.max);
}

template <class F>
double finite_squares(const std::byte* data, std::size_t count, double scale) {
  using Reals = typename F::Reals;
  constexpr std::size_t kBatch = 64 * F::kLanes;
  Doubles total{};
  for (std::size_t done = 0; done < count; done += kBatch) {
    Doubles sums[2]{};
    for_each_vector<F>(data + done * F::kSize, lesser(kBatch, count - done), 0, [&](Reals v) {
      as_doubles(magnitude(v) < static_cast<typename F::Real>(kInfinity) ? v : Reals{}, [&](Doubles part, int half) {
        if constexpr (kIsDouble<F>) part *= scale;
        sums[half] += part * part;
      });
    });
    total += sums[0] + sums[1];
  }
  return sum_of<double>(total);
}

template <class F>
RunStats measure(const std::byte* data, std::size_t count) {
  const std::size_t tail = count % (4 * F::kLanes);
  if (count > tail) {
    RunStats stats = measure_hopefully<F>(data, count - tail);
    if (tail > 0) {
      const std::byte* rest = data + (count - tail) * F::kSize;
      classify<F>(rest, tail, stats);
      stats.squares += finite_squares<F>(rest, tail, 1);
    }
    if (ordinary<F>(stats)) return stats;
  }
  RunStats stats{0, 0, 0, kInfinity, -kInfinity, 0, 0};
  classify<F>(data, count, stats);
  if (stats.min > stats.max) return stats;
  // The square of any narrower type fits in a double.
  int shift = 0;
  if constexpr (kIsDouble<F>) shift = __builtin_ilogb(greater(greater(-stats.min, stats.max), 0x1p-1000));
  stats.squares = finite_squares<F>(data, count, __builtin_ldexp(1, -shift));
  stats.exponent = 2 * shift;
  return stats;
}

template <class F>
double rough_squares(const std::byte* data, std::size_t count) {
  using Reals = typename F::Reals;
  constexpr std::size_t kSums = 8;  // enough to hide the latency of two multiply-add units
  constexpr std::size_t kPair = 2 * F::kStep;
  Reals sums[kSums]{};
  // Four streams, as in `for_each_block`, each with two sums of its own.
  const std::size_t apart = count / (kSums * F::kLanes) * kPair;
  for (std::size_t offset = 0; offset < apart; offset += kPair) {
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < kSums / 2; ++stream) {
      Reals first, second;
      read_two<F>(data + stream * apart + offset, first, second);
      sums[2 * stream] += first * first;
      sums[2 * stream + 1] += second * second;
    }
  }
  data += kSums / 2 * apart;
  count %= kSums * F::kLanes;
  Reals rest{};
  for (; count >= F::kLanes; count -= F::kLanes, data += F::kStep) rest += F::read(data) * F::read(data);
  if (count > 0) {
    const Reals last = F::read(Tail(data, count * F::kSize).data());
    sums[0] += last * last;
  }
  return sum_of<typename F::Real>(((sums[0] + sums[1]) + (sums[2] + sums[3])) +
                                  ((sums[4] + sums[5]) + (sums[6] + sums[7])) + rest);
}

// Only the range shows whether float8 values that were read the fast way are finite.
template <class F>
double float8_squares(const std::byte* data, std::size_t count) {
  const std::size_t tail = count % (4 * F::kLanes), whole = count - tail;
  return (whole > 0 ? measure_hopefully<F>(data, whole).squares : 0) + rough_squares<F>(data + whole, tail);
}

template <class F>
std::size_t find_bad(const std::byte* data, std::size_t count) {
  std::size_t index = 0;
  while (index < count && (load<typename F::Bits>(data + index * F::kSize) & F::kBad) != F::kBad) ++index;
  return index;
}

template <class F>
struct Kernel {
  static constexpr ScanKernel kEntry{measure<F>, kIsFloat8<F> ? float8_squares<F> : rough_squares<F>, find_bad<F>};
};

}  // namespace

template <Isa isa>
const ScanKernel* scan_kernels() {
  return kPerFloatType<ScanKernel, Kernel>;
}
template const ScanKernel* scan_kernels<kBuild>();

}  // namespace firstfault
