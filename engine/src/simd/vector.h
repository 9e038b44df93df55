// Defines vectors of the width that this build targets. For *.isa.cpp files only.
//
// Those files must define nothing that another file might define too: the linker keeps one copy of an inline function,
// and it could be the AVX-512 one. So everything here has internal linkage, and they call builtins in place of the
// standard library. A test reads their symbol tables.
#pragma once

#include <cstddef>
#include <cstdint>

#include "firstfault/isa.h"

#if defined(FIRSTFAULT_AVX512) || defined(FIRSTFAULT_AVX2)
// GCC 12 takes the deliberately undefined operands inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(FIRSTFAULT_NEON)
#include <arm_neon.h>
#endif

#define FIRSTFAULT_INLINE [[gnu::always_inline]] inline
#define FIRSTFAULT_INLINE_LAMBDA __attribute__((always_inline))

namespace firstfault {
namespace {

constexpr Isa kBuild = Isa::FIRSTFAULT_BUILD;
constexpr std::size_t kWidth = kBuild == Isa::avx512 ? 64 : kBuild == Isa::avx2 ? 32 : 16;

template <class T, std::size_t bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(bytes)));
};
template <class T, std::size_t bytes = kWidth>
using Vector = typename VectorOf<T, bytes>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<std::uint32_t>;

template <class V>
FIRSTFAULT_INLINE V load(const std::byte* data) {
  V value;
  __builtin_memcpy(&value, data, sizeof value);
  return value;
}

template <class V>
FIRSTFAULT_INLINE void store(std::byte* data, V value) {
  __builtin_memcpy(data, &value, sizeof value);
}

template <class To, class From>
FIRSTFAULT_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// Return the lesser and the greater. The second operand wins over a NaN in the first.
template <class V>
FIRSTFAULT_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
FIRSTFAULT_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

FIRSTFAULT_INLINE Floats magnitude(Floats v) { return bits_as<Floats>(bits_as<Words>(v) & 0x7fffffffU); }
FIRSTFAULT_INLINE Doubles magnitude(Doubles v) {
  return bits_as<Doubles>(bits_as<Vector<std::uint64_t>>(v) & 0x7fffffffffffffffU);
}

// Combines all lanes into one, by halves.
template <class T, class V, class Combine>
FIRSTFAULT_INLINE T fold(V v, Combine combine) {
  if constexpr (sizeof v == 2 * sizeof(T)) {
    return combine(v[0], v[1]);
  } else {
    struct Halves {
      Vector<T, sizeof(V) / 2> low, high;
    };
    const auto halves = bits_as<Halves>(v);
    return fold<T>(combine(halves.low, halves.high), combine);
  }
}
template <class T, class V>
FIRSTFAULT_INLINE T sum_of(V v) {
  return fold<T>(v, [](auto a, auto b) { return a + b; });
}
template <class T, class V>
FIRSTFAULT_INLINE T least_of(V v) {
  return fold<T>(v, [](auto a, auto b) { return lesser(a, b); });
}
template <class T, class V>
FIRSTFAULT_INLINE T greatest_of(V v) {
  return fold<T>(v, [](auto a, auto b) { return greater(a, b); });
}

// Calls `body` with the lanes of a vector as one or two vectors of doubles, and the number of each.
template <class Body>
FIRSTFAULT_INLINE void as_doubles(Doubles v, Body body) {
  body(v, 0);
}
template <class Body>
FIRSTFAULT_INLINE void as_doubles(Floats v, Body body) {
#if defined(FIRSTFAULT_AVX512)
  body(Doubles(_mm512_cvtps_pd(_mm512_castps512_ps256(v))), 0);
  body(Doubles(_mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))), 1);
#elif defined(FIRSTFAULT_AVX2)
  body(Doubles(_mm256_cvtps_pd(_mm256_castps256_ps128(v))), 0);
  body(Doubles(_mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))), 1);
#elif defined(FIRSTFAULT_NEON)
  body(Doubles(vcvt_f64_f32(vget_low_f32(v))), 0);
  body(Doubles(vcvt_high_f64_f32(v)), 1);
#else
  body(Doubles{v[0], v[1]}, 0);
  body(Doubles{v[2], v[3]}, 1);
#endif
}

// Loads one 8-bit or 16-bit value into each 32-bit lane. GCC 12 converts wide vectors in pieces, hence the intrinsics.
template <class Bits>
FIRSTFAULT_INLINE Words load_widened(const std::byte* data) {
#if defined(FIRSTFAULT_AVX512)
  if constexpr (sizeof(Bits) == 2) return Words(_mm512_cvtepu16_epi32(load<__m256i>(data)));
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(data)));
#elif defined(FIRSTFAULT_AVX2)
  if constexpr (sizeof(Bits) == 2) return Words(_mm256_cvtepu16_epi32(load<__m128i>(data)));
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(data))));
#elif defined(FIRSTFAULT_NEON)
  if constexpr (sizeof(Bits) == 2) return vmovl_u16(load<uint16x4_t>(data));
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(data)))));
#else
  return __builtin_convertvector(load<Vector<Bits, kWidth / 4 * sizeof(Bits)>>(data), Words);
#endif
}

template <class Bits>
FIRSTFAULT_INLINE void store_narrowed(std::byte* data, Words words) {
  store(data, __builtin_convertvector(words, Vector<Bits, kWidth / 4 * sizeof(Bits)>));
}

// Holds the end of an array that is shorter than a vector, with zeros after it.
class Tail {
 public:
  FIRSTFAULT_INLINE Tail(const std::byte* data, std::size_t bytes) {
#if defined(FIRSTFAULT_AVX512)
    store(bytes_, _mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, data));
#else
    store(bytes_, Words{});
    __builtin_memcpy(bytes_, data, bytes);
#endif
  }
  FIRSTFAULT_INLINE std::byte* data() { return bytes_; }

 private:
  alignas(kWidth) std::byte bytes_[kWidth];
};

// Asks for memory that a loop over `bytes` at a time will reach soon. The processor's own prefetch stops at each page.
template <std::size_t bytes, std::size_t distance = 512>
FIRSTFAULT_INLINE void prefetch_ahead(const std::byte* data) {
  constexpr std::size_t kCacheLine = 64;
#pragma GCC unroll 4
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(data) + distance + offset));
  }
}

// Calls `body` with each of some adjacent blocks, and `flush` after at most `batch` of them and at the end. One thread
// gets a third more from memory by reading four distant places in turn than by reading one, unless the four are short.
template <std::size_t bytes, std::size_t batch, bool in_order = false, class Byte, class Body, class Flush>
FIRSTFAULT_INLINE void for_each_block(Byte* data, std::size_t blocks, Body body, Flush flush) {
  constexpr std::size_t kStreams = 4, kDistance = in_order ? 4096 : 512;
  const std::size_t apart = blocks / kStreams * bytes;
  for (std::size_t offset = 0; offset < apart;) {
    for (const std::size_t end = lesser(offset + batch / kStreams * bytes, apart); offset < end; offset += bytes) {
#pragma GCC unroll 4
      for (std::size_t stream = 0; stream < kStreams; ++stream) {
        Byte* block = in_order ? data + kStreams * offset + stream * bytes : data + stream * apart + offset;
        if (!in_order || stream * bytes % 64 == 0) prefetch_ahead<bytes, kDistance>(block);
        body(block);
      }
    }
    flush();
  }
  for (std::size_t offset = kStreams * apart; offset < blocks * bytes; offset += bytes) body(data + offset);
  flush();
}

}  // namespace
}  // namespace firstfault
