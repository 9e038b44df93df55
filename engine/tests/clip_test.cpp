#include "firstfault/clip.h"

#include <cfloat>
#include <stdexcept>

#include "check.h"
#include "samples.h"

using namespace firstfault;
using namespace samples;

namespace {

static_assert(LDBL_MAX_EXP > DBL_MAX_EXP, "the reference needs a long double with more range than a double");

constexpr double kInfinity = INFINITY;
constexpr std::array kOrders{2.0, 2.0, 1.0, kInfinity, 3.0, 0.5, 0.01, 1.5, 400.0, -1.0, -0.25, -kInfinity};

// Half the gap between 1 and the next value, with room for the rounding of the factor.
double rounding(DType dtype) {
  constexpr std::array kRounding{1e-12, 0x1.1p-23, 0x1.01p-11, 0x1.01p-8, 0x1.01p-4, 0x1.01p-3};
  return kRounding.at(static_cast<int>(dtype));
}

std::vector<double> values_of(std::span<const ArrayView> arrays) {
  std::vector<double> values;
  for (const ArrayView& array : arrays) {
    for (std::int64_t i = 0; i < array.count(); ++i) values.push_back(array.at(i));
  }
  return values;
}

long double reference_norm(const std::vector<double>& values, long double p) {
  long double pivot = p < 0 ? HUGE_VALL : 0;
  for (const long double value : values)
    pivot = p < 0 ? std::min(pivot, std::abs(value)) : std::max(pivot, std::abs(value));
  if (pivot == 0 || std::isinf(p)) return pivot;
  long double sum = 0;
  for (const double value : values) sum += std::pow(std::abs(value) / pivot, p);
  return pivot * std::pow(sum, 1 / p);
}

long double widened(Magnitude number) {
  return std::ldexp(static_cast<long double>(number.fraction()), static_cast<int>(number.exponent()));
}

template <class Body>
bool refused(Body body) {
  try {
    body();
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

}  // namespace

TEST(agrees_with_long_double_for_any_types_order_and_strides) {
  on_every_isa([] {
    auto random = seeded(1);
    int clipped = 0;
    for (int round = 0; round < 360; ++round) {
      std::vector<Buffer> buffers;
      std::vector<ArrayView> arrays;
      for (std::uint64_t left = random() % 3 + 1; left > 0; --left) {
        buffers.emplace_back(kFloatTypes[random() % 6], random() % (round % 61 == 0 ? 5000 : 150) + 1).fill(random);
      }
      arrays.reserve(buffers.size());
      for (const Buffer& buffer : buffers) {
        arrays.push_back(random() % 3 == 0 ? scrambled(buffer.view(), random) : buffer.view());
      }
      const double p = kOrders[round % kOrders.size()];
      const std::vector<double> before = values_of(arrays);
      const long double norm = reference_norm(before, p);
      const auto near = static_cast<double>(std::min<long double>(norm, DBL_MAX));
      const double limit = std::array{1.0, near / 3, 1e-30, 1e-300, near * 2}[random() % 5];

      CHECK(close(widened(clip_norm(arrays, limit, p)), norm, 1e-13));
      const long double factor = norm > limit ? limit / norm : 1;
      clipped += factor < 1 ? 1 : 0;
      auto old = before.begin();
      for (const ArrayView& array : arrays) {
        for (std::int64_t i = 0; i < array.count(); ++i, ++old) {
          const double slack = info(array.dtype).smallest * (info(array.dtype).size < 4 ? 0.51 : 1);
          CHECK(factor == 1 ? array.at(i) == *old : close(array.at(i), *old * factor, rounding(array.dtype), slack));
          CHECK_EQ(std::signbit(array.at(i)), std::signbit(*old));
        }
      }
    }
    CHECK(clipped > 150);
  });
}

TEST(a_bad_value_changes_nothing) {
  on_every_isa([] {
    auto random = seeded(2);
    for (const DType dtype : kFloatTypes) {
      for (const double p : {2.0, 1.0, 0.0, 0.5, -1.0, kInfinity, -kInfinity}) {
        std::array buffers{Buffer(DType::float32, 90), Buffer(dtype, static_cast<std::int64_t>(random() % 200 + 1))};
        for (Buffer& buffer : buffers) buffer.fill(random);
        buffers[1].poison(random, 2);
        const auto before = buffers;
        const std::array arrays{buffers[0].view(), buffers[1].view()};
        const double norm = clip_norm(arrays, 1e-3, p).value();
        const bool has_nan = std::ranges::any_of(values_of(arrays), [](double value) { return std::isnan(value); });
        CHECK(has_nan ? std::isnan(norm) : norm == kInfinity);
        CHECK(buffers == before);
      }
    }
  });
}

TEST(writes_only_inside_the_view) {
  on_every_isa([] {
    for (const std::int64_t step : {1, 3}) {
      std::vector<float> values(200, 8);
      ArrayView view = ArrayView::flat(&values[5], DType::float32, 49);
      view.strides[0] *= step;
      CHECK_EQ(clip_norm({&view, 1}, 7).value(), 56);
      CHECK_EQ(std::ranges::count(values, 1.0F), 49);
      CHECK_EQ(std::ranges::count(values, 8.0F), 151);
    }
  });
}

TEST(scaling_by_one_keeps_every_value_of_the_small_types) {
  on_every_isa([] {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float8_e4m3fn, DType::float8_e5m2}) {
      const auto count = static_cast<std::int64_t>(Buffer(dtype, 0).largest_bits() + 1);
      Buffer buffer(dtype, 2 * count);
      for (std::int64_t i = 0; i < 2 * count; ++i) buffer.set_bits(i, i / 2 + (i % 2 == 0 ? 0 : buffer.sign_bit()));
      const Buffer before = buffer;
      scale(std::array{buffer.view()}, Magnitude(1));
      CHECK(buffer == before);
    }
  });
}

TEST(an_order_near_zero_has_a_norm_beyond_any_float) {
  std::vector<double> values(1024, 1.0);
  const std::array arrays{ArrayView::flat(values.data(), DType::float64, 1024)};
  const Magnitude norm = clip_norm(arrays, kInfinity, 0x1p-20);
  CHECK_EQ(norm.exponent(), 10 * 1024 * 1024 + 1);
  CHECK_EQ(norm.value(), DBL_MAX);
  CHECK_EQ(values[0], 1);
  clip_norm(arrays, DBL_MAX, 1e-300);
  CHECK_EQ(values[0], 0);
}

TEST(threads_change_no_bit) {
  std::vector<float> alone(4'400'000);
  for (std::size_t i = 0; i < alone.size(); ++i) alone[i] = 0.1F + static_cast<float>(i % 1009);
  std::vector<float> together = alone;
  const auto clip = [](std::vector<float>& values, unsigned threads) {
    return clip_norm(std::array{ArrayView::flat(values.data(), DType::float32, 4'400'000)}, 1, 2, threads).value();
  };
  CHECK_EQ(clip(together, 2), clip(alone, 1));
  CHECK(alone == together && alone.back() < 1);
}

TEST(refuses_nonsense_before_it_writes) {
  std::array<float, 2> values{3, 4};
  const ArrayView floats = ArrayView::flat(values.data(), DType::float32, 2);
  const ArrayView integers = ArrayView::flat(values.data(), DType::int32, 2);
  CHECK(refused([&] { clip_norm(std::array{floats}, -1); }));
  CHECK(refused([&] { clip_norm(std::array{floats}, NAN); }));
  CHECK(refused([&] { clip_norm(std::array{floats}, 1, NAN); }));
  CHECK(refused([&] { scale(std::array{floats, integers}, Magnitude(0.5)); }));
  CHECK(refused([&] { scale(std::array{floats}, Magnitude(2)); }));
  CHECK_EQ(values[0], 3);
}
