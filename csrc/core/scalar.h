// One element at a time: loads, stores and conversions, with the same bits on host and device.
// Kernels use these where the element type is a run-time value, and vector code where it is hot.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/dtype.h"

namespace mirgemm {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;
inline constexpr uint8_t kFp8Nan = 0x7F;

MIRGEMM_HD float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

MIRGEMM_HD uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The magnitude of a small IEEE-like format, for finite codes. Normal codes are re-biased and
// subnormal ones scaled as integers, so no step meets a float32 subnormal.
template <int kMantissaBits, int kBias>
MIRGEMM_HD float widen_magnitude(uint32_t code) {
  if (code < (1U << kMantissaBits)) {
    return static_cast<float>(code) * float_from_bits((128U - kBias - kMantissaBits) << 23);
  }
  return float_from_bits((code << (23 - kMantissaBits)) + ((127U - kBias) << 23));
}

// The inverse, rounding to nearest even. `magnitude` is at most the format's overflow threshold.
template <int kMantissaBits, int kBias>
MIRGEMM_HD uint32_t narrow_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  const uint32_t bits = bits_of(magnitude);
  if (bits < ((128U - kBias) << 23)) {
    // Adding a float whose last place is the smallest subnormal lets the adder do the rounding.
    constexpr uint32_t kAnchor = (128U - kBias + kDropped) << 23;
    return bits_of(magnitude + float_from_bits(kAnchor)) - kAnchor;
  }
  const uint32_t half_to_even = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  return (bits - ((127U - kBias) << 23) + half_to_even) >> kDropped;
}

MIRGEMM_HD float decode_f16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t code = bits & 0x7FFF;
  const uint32_t magnitude =
      code >= 0x7C00 ? kInfinityBits | (code << 13) : bits_of(widen_magnitude<10, 15>(code));
  return float_from_bits(magnitude | ((bits & 0x8000) << 16));
#endif
}

MIRGEMM_HD float decode_e4m3(uint32_t bits) {
  const uint32_t code = bits & 0x7F;
  const uint32_t magnitude = code == kFp8Nan ? kNanBits : bits_of(widen_magnitude<3, 7>(code));
  return float_from_bits(magnitude | ((bits & 0x80) << 24));
}

MIRGEMM_HD float decode_e8m0(uint32_t bits) {
  constexpr uint32_t kSmallest = 1U << 22;  // 2^-127, which is subnormal
  const float value = float_from_bits(bits << 23 < kSmallest ? kSmallest : bits << 23);
  return (value * 0.0F) + value;  // the largest code is NaN
}

// The exact value of an element, given in the low bits of `bits`.
MIRGEMM_HD float decode(DType dtype, uint32_t bits) {
  if (dtype == DType::f32) return float_from_bits(bits);
  if (dtype == DType::bf16) return float_from_bits(bits << 16);
  if (dtype == DType::e8m0) return decode_e8m0(bits);
  if (dtype == DType::e4m3) return decode_e4m3(bits);
  return decode_f16(dtype == DType::e5m2 ? bits << 8 : bits);
}

MIRGEMM_HD uint16_t encode_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const uint32_t bits = bits_of(value);
  if ((bits & ~kSignBit) > kInfinityBits) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
#endif
}

MIRGEMM_HD uint16_t encode_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = bits_of(value) & ~kSignBit;
  if (bits > kInfinityBits) return 0x7FFF;
  const float magnitude = float_from_bits(bits);
  const uint32_t code = magnitude >= 65536.0F ? 0x7C00 : narrow_magnitude<10, 15>(magnitude);
  return static_cast<uint16_t>(code | ((bits_of(value) & kSignBit) >> 16));
#endif
}

// Rounds to nearest even and saturates, infinities included. Every NaN becomes kFp8Nan.
MIRGEMM_HD uint8_t encode_fp8(DType dtype, float value) {
  const uint32_t bits = bits_of(value) & ~kSignBit;
  if (bits > kInfinityBits) return kFp8Nan;
  const float magnitude =
      float_from_bits(bits) < fp8_max(dtype) ? float_from_bits(bits) : fp8_max(dtype);
  const uint32_t code =
      dtype == DType::e4m3 ? narrow_magnitude<3, 7>(magnitude) : narrow_magnitude<2, 15>(magnitude);
  return static_cast<uint8_t>(code | ((bits_of(value) & kSignBit) >> 24));
}

MIRGEMM_HD uint32_t load_bits(const void* data, DType dtype, int64_t index) {
  if (bytes_of(dtype) == 4) return bits_of(static_cast<const float*>(data)[index]);
  if (bytes_of(dtype) == 2) return static_cast<const uint16_t*>(data)[index];
  return static_cast<const uint8_t*>(data)[index];
}

MIRGEMM_HD float load_float(const void* data, DType dtype, int64_t index) {
  return decode(dtype, load_bits(data, dtype, index));
}

// `dtype` is one of the float types.
MIRGEMM_HD void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::f32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == DType::bf16 ? encode_bf16(value) : encode_f16(value);
  }
}

}  // namespace mirgemm
