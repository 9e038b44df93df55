// Implements the loops over values that are already doubles.
#include "aggregate/kernel.h"
#include "simd/vector.h"

namespace firstfault::aggregation {
namespace {

constexpr std::size_t kLanes = kWidth / sizeof(double);
constexpr double kInfinity = __builtin_inf();

FIRSTFAULT_INLINE Doubles get(const double* values) {
  return load<Doubles>(reinterpret_cast<const std::byte*>(values));
}
FIRSTFAULT_INLINE void put(double* values, Doubles v) { store(reinterpret_cast<std::byte*>(values), v); }

FIRSTFAULT_INLINE Doubles where_finite(Doubles a, Doubles b, Doubles value, Doubles otherwise) {
  return greater(magnitude(a), magnitude(b)) < kInfinity ? value : otherwise;
}

double gap(const double* a, const double* b, std::size_t count, double before, double after) {
  Doubles sums[4]{};
  for (std::size_t at = 0; at < count; at += 4 * kLanes) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < 4; ++i) {
      const Doubles x = get(a + at + i * kLanes), y = get(b + at + i * kLanes);
      const Doubles apart = where_finite(x, y, (x * before - y * before) * after, Doubles{});
      sums[i] += apart * apart;
    }
  }
  return sum_of<double>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The builtin for one value would call the library, to set errno.
FIRSTFAULT_INLINE Doubles root(Doubles v) {
#if defined(FIRSTFAULT_AVX512)
  return _mm512_sqrt_pd(v);
#elif defined(FIRSTFAULT_AVX2)
  return _mm256_sqrt_pd(v);
#elif defined(FIRSTFAULT_NEON)
  return vsqrtq_f64(v);
#else
  return Doubles{__builtin_sqrt(v[0]), __builtin_sqrt(v[1])};
#endif
}

// The state is kept in large units, and the second moment as its root, so that neither can overflow.
constexpr double kUnit = 0x1p32;

FIRSTFAULT_INLINE Doubles next_second(const StepRule& rule, Doubles second, Doubles change) {
  const Doubles size = magnitude(change);
  const Doubles larger = greater(second, size);
  const Doubles down = larger > 0x1p500    ? Doubles{} + 0x1p-600
                       : larger < 0x1p-500 ? Doubles{} + 0x1p600
                                           : 1 - Doubles{};
  const Doubles a = second * down, b = size * down;
  Doubles added = b * b * rule.square_gain;
  if (rule.yogi) added = a > b ? -added : a < b ? added : Doubles{};
  return root(greater(a * a * rule.beta2 + added, Doubles{})) / down;
}

void step(const StepRule& rule, const double* model, std::size_t count, double* mean, double* first, double* second) {
  const double tau = greater(rule.tau / kUnit, __DBL_DENORM_MIN__);
  for (std::size_t at = 0; at < count; at += kLanes) {
    const Doubles old = get(model + at), target = get(mean + at);
    const Doubles change = where_finite(old, target, target / kUnit - old / kUnit, Doubles{});
    const Doubles moment = get(first + at) * rule.beta1 + change * rule.gain;
    put(first + at, moment);
    Doubles next;
    if (rule.adaptive) {
      const Doubles spread = next_second(rule, get(second + at), change);
      put(second + at, spread);
      next = old + moment / (spread + tau) * rule.rate;
    } else {
      // From the nearer end, so that a rate of 1 with no momentum gives the mean itself.
      const Doubles base = rule.rate < 0.5 ? old : target;
      const Doubles move = moment * rule.rate - (rule.rate < 0.5 ? Doubles{} : change);
      next = magnitude(move) < 0x1p900 ? base + move * kUnit : (base / kUnit + move) * kUnit;
    }
    put(mean + at, where_finite(old, target, next, target));
  }
}

constexpr WideKernel kKernel{gap, step};

}  // namespace

template <Isa isa>
const WideKernel* wide_kernel() {
  return &kKernel;
}
template const WideKernel* wide_kernel<kBuild>();

}  // namespace firstfault::aggregation
