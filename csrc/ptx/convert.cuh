// Conversions of packed pairs. The first value of a pair is in the low bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/scalar.h"

namespace mirgemm::ptx {

template <typename To, typename From>
__device__ inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Rounds to nearest even. FP8 saturates, and its NaN is kFp8Nan.
template <DType kType>
__device__ inline uint32_t pack(float first, float second) {
  if constexpr (kType == DType::bf16) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  } else if constexpr (kType == DType::f16) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    static_assert(is_fp8(kType));
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                    kType == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
#else
    // The toolkit's emulation goes through float64.
    return encode_fp8(kType, first) | (encode_fp8(kType, second) << 8);
#endif
  }
}

template <DType kType>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::bf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    static_assert(kType == DType::f16);
    return __half22float2(bit_cast<__half2>(pair));
  }
}

// Two pairs of FP8 values. Unlike a permutation of bytes, this costs nothing after pack().
__device__ inline uint32_t join(uint16_t first, uint16_t second) {
  uint32_t four;
  asm("mov.b32 %0, {%1, %2};" : "=r"(four) : "h"(first), "h"(second));
  return four;
}

// In each half of two pairs, the magnitude that is larger or is not NaN, with any sign.
template <DType kType>
__device__ inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (kType == DType::bf16) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;
  return bit_cast<uint32_t>(__hmax2(__habs2(bit_cast<Pair>(a)), __habs2(bit_cast<Pair>(b))));
#endif
}

// Pair `half` (0 or 1) of four FP8 values, as two of kTo. Exact, NaN included.
template <DType kFrom, DType kTo>
__device__ inline uint32_t widen(uint32_t four, int half) {
  if constexpr (kTo == DType::bf16) {
    const float2 values = unpack<DType::f16>(widen<kFrom, DType::f16>(four, half));
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  } else {
    static_assert(is_fp8(kFrom) && kTo == DType::f16);
    const uint32_t high_bytes = __byte_perm(four, 0, half == 0 ? 0x1404 : 0x3424);
    if constexpr (kFrom == DType::e5m2) return high_bytes;
#if __CUDA_ARCH__ >= 890
    // Unlike a shift, this split lets the conversion pick its half of the register for free.
    uint16_t pairs[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(four));
    return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pairs[half], __NV_E4M3));
#else
    // Moved into place, the bits read as the value over 2^8. Only NaN's all-ones magnitude carries
    // into the top exponent bit, which makes it an fp16 NaN.
    const uint32_t magnitudes = (high_bytes >> 1) & 0x3F803F80;
    const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
    const auto scaled = bit_cast<__half2>((high_bytes & 0x80008000) | magnitudes | nans);
    return bit_cast<uint32_t>(__hmul2(scaled, __float2half2_rn(256.0F)));
#endif
  }
}

// Both pairs, as mma takes a row's four values.
template <DType kFrom, DType kTo>
__device__ inline uint2 widen_four(uint32_t four) {
  return {widen<kFrom, kTo>(four, 0), widen<kFrom, kTo>(four, 1)};
}

}  // namespace mirgemm::ptx
