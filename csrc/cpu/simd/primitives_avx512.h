// The primitives for AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about its own headers' deliberately undefined registers.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::avx512 {

MIRGEMM_INLINE __m256i low_half(Shorts values) {
  return _mm512_castsi512_si256(as<__m512i>(values));
}

MIRGEMM_INLINE __m256i high_half(Shorts values) {
  return _mm512_extracti64x4_epi64(as<__m512i>(values), 1);
}

MIRGEMM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

MIRGEMM_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return as<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

MIRGEMM_INLINE void store_bytes(uint8_t* to, Shorts values) {
  store(to, _mm512_cvtepi16_epi8(as<__m512i>(values)));
}

MIRGEMM_INLINE Shorts narrow(Words low, Words high) {
  // The pack works within 128-bit quarters, so its 64-bit pieces come from low and high in turn.
  const __m512i packed = _mm512_packus_epi32(as<__m512i>(low), as<__m512i>(high));
  return as<Shorts>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

MIRGEMM_INLINE Step widen_bf16(Shorts codes) {
  return {.low = as<Floats>(as<Words>(_mm512_cvtepu16_epi32(low_half(codes))) << 16),
          .high = as<Floats>(as<Words>(_mm512_cvtepu16_epi32(high_half(codes))) << 16)};
}

MIRGEMM_INLINE Step widen_f16(Shorts codes) {
  return {.low = _mm512_cvtph_ps(low_half(codes)), .high = _mm512_cvtph_ps(high_half(codes))};
}

}  // namespace mirgemm::cpu::avx512
MIRGEMM_TARGET_END
