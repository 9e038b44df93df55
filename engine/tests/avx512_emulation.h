// Lets a processor with only AVX2 run the AVX-512 build of the kernels, which qemu cannot. The compiler splits plain
// vector code itself; these stand in for the few intrinsics.
#pragma once

#include <immintrin.h>

#define __builtin_cpu_supports(feature) true

namespace {

template <class Whole, class Half>
Whole joined(Half low, Half high) {
  const Half halves[2]{low, high};
  return __builtin_bit_cast(Whole, halves);
}

template <class Half, class Whole>
Half half_of(Whole whole, int index) {
  struct Halves {
    Half part[2];
  };
  return __builtin_bit_cast(Halves, whole).part[index];
}

inline __m512i masked_bytes(unsigned long long mask, const void* data) {
  unsigned char bytes[64]{};
  for (int i = 0; i < 64; ++i) {
    if ((mask >> i & 1) != 0) bytes[i] = static_cast<const unsigned char*>(data)[i];
  }
  return __builtin_bit_cast(__m512i, bytes);
}

}  // namespace

#undef _mm512_cvtps_ph
#undef _mm512_extractf32x8_ps
#define BY_HALVES(To, From, convert, v) joined<To>(convert(half_of<From>(v, 0)), convert(half_of<From>(v, 1)))
#define _mm512_cvtph_ps(v) BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, v)
#define _mm512_cvtps_pd(v) BY_HALVES(__m512d, __m128, _mm256_cvtps_pd, v)
#define _mm512_sqrt_pd(v) BY_HALVES(__m512d, __m256d, _mm256_sqrt_pd, v)
#define _mm512_cvtepu16_epi32(v) BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, v)
#define _mm512_cvtepu8_epi32(v) joined<__m512i>(_mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_srli_si128(v, 8)))
#define _mm512_cvtps_ph(v, mode) \
  joined<__m256i>(_mm256_cvtps_ph(half_of<__m256>(v, 0), mode), _mm256_cvtps_ph(half_of<__m256>(v, 1), mode))
#define _mm512_castps512_ps256(v) half_of<__m256>(v, 0)
#define _mm512_extractf32x8_ps(v, index) half_of<__m256>(v, index)
#define _mm512_maskz_loadu_epi8(mask, data) masked_bytes(mask, data)
