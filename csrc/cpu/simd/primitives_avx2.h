// The primitives for AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::avx2 {

MIRGEMM_INLINE __m128i low_half(Shorts values) {
  return _mm256_castsi256_si128(as<__m256i>(values));
}

MIRGEMM_INLINE __m128i high_half(Shorts values) {
  return _mm256_extracti128_si256(as<__m256i>(values), 1);
}

MIRGEMM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

MIRGEMM_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return as<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

MIRGEMM_INLINE void store_bytes(uint8_t* to, Shorts values) {
  store(to, _mm_packus_epi16(low_half(values), high_half(values)));
}

MIRGEMM_INLINE Shorts narrow(Words low, Words high) {
  // The pack works within 128-bit halves, which leaves the middle two quarters swapped.
  const __m256i packed = _mm256_packus_epi32(as<__m256i>(low), as<__m256i>(high));
  return as<Shorts>(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
}

MIRGEMM_INLINE Step widen_bf16(Shorts codes) {
  return {.low = as<Floats>(as<Words>(_mm256_cvtepu16_epi32(low_half(codes))) << 16),
          .high = as<Floats>(as<Words>(_mm256_cvtepu16_epi32(high_half(codes))) << 16)};
}

MIRGEMM_INLINE Step widen_f16(Shorts codes) {
  return {.low = _mm256_cvtph_ps(low_half(codes)), .high = _mm256_cvtph_ps(high_half(codes))};
}

}  // namespace mirgemm::cpu::avx2
MIRGEMM_TARGET_END
