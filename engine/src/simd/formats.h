// Defines the float types as kernels see them: `read` gives a vector of exact values, NaN and Inf included, and `write`
// rounds finite values that are in range to the nearest. For *.isa.cpp files only.
#pragma once

#include <type_traits>

#include "simd/vector.h"

namespace firstfault {
namespace {

// Holds the sizes and the bit pattern that every format has.
template <class RealType, class BitsType, BitsType bad>
struct Format {
  using Real = RealType;
  using Reals = Vector<Real>;
  using Bits = BitsType;
  static constexpr std::size_t kSize = sizeof(Bits);
  static constexpr std::size_t kLanes = kWidth / sizeof(Real);
  static constexpr std::size_t kStep = kLanes * kSize;  // the bytes of one `read`
  static constexpr Bits kBad = bad;                     // all set in a NaN or an Inf, and in nothing else
};

// Reads and writes float32 or float64.
template <class Real, class Bits, Bits bad>
struct NativeFloat : Format<Real, Bits, bad> {
  FIRSTFAULT_INLINE static Vector<Real> read(const std::byte* data) { return load<Vector<Real>>(data); }
  FIRSTFAULT_INLINE static void write(std::byte* data, Vector<Real> values) { store(data, values); }
};

using Float64 = NativeFloat<double, std::uint64_t, 0x7ff0000000000000>;
using Float32 = NativeFloat<float, std::uint32_t, 0x7f800000>;

// Drops the low bits, rounding to the nearest and to even.
template <unsigned bits>
FIRSTFAULT_INLINE Words round_off(Words words) {
  return (words + ((1U << (bits - 1)) - 1) + ((words >> bits) & 1U)) >> bits;
}

// Reads and writes bfloat16, as the upper half of a float32.
struct BFloat16 : Format<float, std::uint16_t, 0x7f80> {
  FIRSTFAULT_INLINE static Floats read(const std::byte* data) {
    return bits_as<Floats>(load_widened<Bits>(data) << 16);
  }
  FIRSTFAULT_INLINE static void write(std::byte* data, Floats values) {
    store_narrowed<Bits>(data, round_off<16>(bits_as<Words>(values)));
  }
};

// Reads and writes float16 or a float8. No step here makes a subnormal float, which some processors take a hundred
// times as long over.
template <class Bits, unsigned fraction_bits, Bits bad>
struct SmallFloat : Format<float, Bits, bad> {
  static constexpr unsigned kSignBit = 8 * sizeof(Bits) - 1;
  static constexpr unsigned kShift = 23 - fraction_bits;
  static constexpr std::uint32_t kBias = (1U << (kSignBit - fraction_bits - 1)) - 1;
  static constexpr std::uint32_t kRebias = (127 - kBias) << 23U;
  static constexpr std::uint32_t kLeastNormal = kRebias + (1U << 23U);

  FIRSTFAULT_INLINE static Floats read(const std::byte* data) {
    const Words raw = load_widened<Bits>(data);
    const auto size = bits_as<Vector<std::int32_t>>(raw & ((1U << kSignBit) - 1));
    const Words moved = bits_as<Words>(size) << kShift;
    const Floats subnormal = bits_as<Floats>(moved + kLeastNormal) - bits_as<float>(kLeastNormal);
    const Words finite =
        size < static_cast<std::int32_t>(1U << fraction_bits) ? bits_as<Words>(subnormal) : moved + kRebias;
    const Words positive = size >= bad ? moved | 0x7f800000U : finite;
    return bits_as<Floats>(positive | (raw >> kSignBit << 31));
  }

  FIRSTFAULT_INLINE static void write(std::byte* data, Floats values) {
    // Adding a number whose last place is this type's least value makes the processor round there.
    constexpr std::uint32_t kAligner = kLeastNormal + (kShift << 23U);
    const Floats size = magnitude(values);
    const Words subnormal = bits_as<Words>(size + bits_as<float>(kAligner)) - kAligner;
    const Words normal = round_off<kShift>(bits_as<Words>(size) - kRebias);
    const Words sign = bits_as<Words>(values) >> 31 << kSignBit;
    store_narrowed<Bits>(data, (size < bits_as<float>(kLeastNormal) ? subnormal : normal) | sign);
  }
};

using Float8E4M3 = SmallFloat<std::uint8_t, 3, 0x7f>;
using Float8E5M2 = SmallFloat<std::uint8_t, 2, 0x7c>;

// Reads and writes float16, with the processor's own conversion where it has one.
struct Float16 : SmallFloat<std::uint16_t, 10, 0x7c00> {
#if defined(FIRSTFAULT_AVX512)
  FIRSTFAULT_INLINE static Floats read(const std::byte* data) { return _mm512_cvtph_ps(load<__m256i>(data)); }
  FIRSTFAULT_INLINE static void write(std::byte* data, Floats values) { store(data, _mm512_cvtps_ph(values, 0)); }
#elif defined(FIRSTFAULT_AVX2)
  FIRSTFAULT_INLINE static Floats read(const std::byte* data) { return _mm256_cvtph_ps(load<__m128i>(data)); }
  FIRSTFAULT_INLINE static void write(std::byte* data, Floats values) { store(data, _mm256_cvtps_ph(values, 0)); }
#elif defined(FIRSTFAULT_NEON)
  FIRSTFAULT_INLINE static Floats read(const std::byte* data) { return vcvt_f32_f16(load<float16x4_t>(data)); }
  FIRSTFAULT_INLINE static void write(std::byte* data, Floats values) { store(data, vcvt_f16_f32(values)); }
#endif
};

// Reads two vectors of values in no particular order, which is cheaper for bfloat16.
template <class F>
FIRSTFAULT_INLINE void read_two(const std::byte* data, typename F::Reals& first, typename F::Reals& second) {
  if constexpr (std::is_same_v<F, BFloat16>) {
    const auto pairs = load<Words>(data);
    first = bits_as<Floats>(pairs << 16);
    second = bits_as<Floats>(pairs & 0xffff0000U);
  } else {
    first = F::read(data);
    second = F::read(data + F::kStep);
  }
}

// Reads a whole vector of float8 values, in no particular order and with any sign, as four of floats, which are the
// values times `kScale`. A NaN or an Inf may come out finite. This takes a third of the work of `F::read`.
template <class F>
struct Float8Sizes {
#if defined(FIRSTFAULT_AVX512) || defined(FIRSTFAULT_AVX2) || defined(FIRSTFAULT_NEON)
  // With its fraction in the place of a float16's, a float8 is one, even if it is subnormal.
  static constexpr double kScale = 1.0 / (1U << (Float16::kBias - F::kBias));

  FIRSTFAULT_INLINE static void read(const std::byte* data, Floats (&sizes)[4]) {
    constexpr unsigned kUp = F::kShift - Float16::kShift;
    constexpr std::uint16_t kMask = 0x7fU << kUp;
    const auto pairs = load<Vector<std::uint16_t>>(data);
    convert(kUp == 8 ? pairs << kUp : (pairs << kUp) & kMask, sizes[0], sizes[1]);
    convert((pairs >> (8 - kUp)) & kMask, sizes[2], sizes[3]);
  }

  // Does as `Float16::read`, for values that are in a register.
  FIRSTFAULT_INLINE static void convert(Vector<std::uint16_t> bits, Floats& first, Floats& second) {
#if defined(FIRSTFAULT_AVX512)
    first = _mm512_cvtph_ps(__m256i(_mm512_castps512_ps256(__m512(bits))));
    second = _mm512_cvtph_ps(__m256i(_mm512_extractf32x8_ps(__m512(bits), 1)));
#elif defined(FIRSTFAULT_AVX2)
    first = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits)));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1));
#else
    first = vcvt_f32_f16(vget_low_f16(float16x8_t(bits)));
    second = vcvt_high_f32_f16(float16x8_t(bits));
#endif
  }
#else
  static constexpr double kScale = 2U << F::kBias;

  FIRSTFAULT_INLINE static void read(const std::byte* data, Floats (&sizes)[4]) {
    const auto words = load<Words>(data);
#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; ++i) {
      const Words moved = 8 * i < F::kShift ? words << (F::kShift - 8 * i) : words >> (8 * i - F::kShift);
      // A subnormal value with the fraction f comes out as 2 + 2f, and should be 4f, which is less only for those.
      const auto normal = bits_as<Floats>((moved & (0x7fU << F::kShift)) | bits_as<std::uint32_t>(2.0F));
      sizes[i] = lesser(normal + normal - 4, normal);
    }
  }
#endif
};

// Calls `body` with every value, a vector at a time. Lanes past the end hold `filler`.
template <class F, class Body>
FIRSTFAULT_INLINE void for_each_vector(const std::byte* data, std::size_t count, typename F::Real filler, Body body) {
  for (; count >= F::kLanes; count -= F::kLanes, data += F::kStep) body(F::read(data));
  if (count == 0) return;
  typename F::Reals lane{};
#pragma GCC unroll 16
  for (std::size_t i = 0; i < F::kLanes; ++i) lane[i] = static_cast<typename F::Real>(i);
  const auto values = F::read(Tail(data, count * F::kSize).data());
  body(lane < static_cast<typename F::Real>(count) ? values : filler - typename F::Reals{});
}

// Holds one entry per float type, in the order of `DType`.
template <class Entry, template <class> class Make>
constexpr Entry kPerFloatType[] = {Make<Float64>::kEntry,  Make<Float32>::kEntry,    Make<Float16>::kEntry,
                                   Make<BFloat16>::kEntry, Make<Float8E4M3>::kEntry, Make<Float8E5M2>::kEntry};

}  // namespace
}  // namespace firstfault
