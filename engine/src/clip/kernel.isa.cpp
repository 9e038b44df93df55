#include "clip/kernel.h"

#include "simd/formats.h"

namespace firstfault {
namespace {

template <class F, int power>
double sum_powers(const std::byte* data, std::size_t count) {
  // Short batches keep the rounding of float64 terms from adding up.
  constexpr std::size_t kBatch = 32;
  constexpr std::size_t kBlock = 4 * F::kLanes;
  const auto add = [](Doubles(&sums)[2], typename F::Reals values) FIRSTFAULT_INLINE_LAMBDA {
    as_doubles(values, [&](Doubles part, int half) { sums[half] += power == 2 ? part * part : magnitude(part); });
  };
  Doubles total{};
  Doubles sums[4][2]{};
  for_each_vector<F>(data + count / kBlock * kBlock * F::kSize, count % kBlock, 0,
                     [&](typename F::Reals values) { add(sums[0], values); });
  for_each_block<4 * F::kStep, kBatch>(
      data, count / kBlock,
      [&](const std::byte* block) FIRSTFAULT_INLINE_LAMBDA {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) add(sums[i], F::read(block + i * F::kStep));
      },
      [&]() FIRSTFAULT_INLINE_LAMBDA {
        total += ((sums[0][0] + sums[1][0]) + (sums[2][0] + sums[3][0])) +
                 ((sums[0][1] + sums[1][1]) + (sums[2][1] + sums[3][1]));
#pragma GCC unroll 4
        for (auto& pair : sums) pair[0] = pair[1] = Doubles{};
      });
  return sum_of<double>(total);
}

template <class F>
Sizes sizes(const std::byte* data, std::size_t count) {
  using Real = typename F::Real;
  using Reals = typename F::Reals;
  // Without its sign, a float's bits are in the order of its size, with NaN above Inf.
  using Key = std::conditional_t<sizeof(Real) == 8, std::int64_t, std::int32_t>;
  const Real first = F::read(Tail(data, F::kSize).data())[0];
  auto least = bits_as<Vector<Key>>(magnitude(Reals{} + first));
  auto greatest = least;
  for_each_vector<F>(data, count, first, [&](Reals values) {
    const auto keys = bits_as<Vector<Key>>(magnitude(values));
    least = lesser(keys, least);
    greatest = greater(keys, greatest);
  });
  return {bits_as<Real>(least_of<Key>(least)), bits_as<Real>(greatest_of<Key>(greatest))};
}

template <class F>
void copy_sizes(const std::byte* data, std::size_t count, double* sizes) {
  auto* out = reinterpret_cast<std::byte*>(sizes);
  for_each_vector<F>(data, count, 0, [&](typename F::Reals values) {
    as_doubles(magnitude(values), [&](Doubles part, int) {
      store(out, part);
      out += sizeof part;
    });
  });
}

template <class F>
void scale(std::byte* data, std::size_t count, const SplitFactor& factor) {
  using Real = typename F::Real;
  const auto a = static_cast<Real>(factor.parts[0]);
  const auto b = static_cast<Real>(factor.parts[1]);
  const auto c = static_cast<Real>(factor.parts[2]);
  const auto multiply = [=](std::byte* values)
                            FIRSTFAULT_INLINE_LAMBDA { F::write(values, F::read(values) * a * b * c); };
  for_each_block<F::kStep, 1024>(data, count / F::kLanes, multiply, [] {});
  data += count / F::kLanes * F::kStep;
  count %= F::kLanes;
  if (count == 0) return;
  Tail tail(data, count * F::kSize);
  multiply(tail.data());
  __builtin_memcpy(data, tail.data(), count * F::kSize);
}

template <class F>
struct Kernel {
  static constexpr ClipKernel kEntry{sum_powers<F, 1>, sum_powers<F, 2>, sizes<F>, copy_sizes<F>, scale<F>};
};

}  // namespace

template <Isa isa>
const ClipKernel* clip_kernels() {
  return kPerFloatType<ClipKernel, Kernel>;
}
template const ClipKernel* clip_kernels<kBuild>();

}  // namespace firstfault
