// The conversions of core/scalar.h, a step at a time. They give the same bits, but for the payload
// of a float32 NaN.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/scalar.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// e4m3 is decoded as float16, whose exponent bias is larger by 8.
template <DType kType>
inline constexpr float kRawUnit = kType == DType::e4m3 ? 0x1p8F : 1.0F;

// Takes sign-extended bytes. Subnormals stay subnormal in float16, which widens at full speed.
MIRGEMM_INLINE Shorts e4m3_as_f16(Shorts bytes) {
  constexpr uint16_t kLastPlace = 0x0080;
  constexpr uint16_t kTopExponentBit = 0x4000;
  // The shift leaves a copy of the sign in the top exponent bit, which must be 1 for NaN and 0
  // otherwise. NaN is the only code from which an increment carries that far.
  const Shorts shifted = bytes << 7;
  return shifted ^ ((shifted + kLastPlace) & kTopExponentBit);
}

// A step of elements, in units of kRawUnit: a sum of them need be corrected only once.
template <DType kType>
MIRGEMM_INLINE Step load_raw(const uint8_t* from) {
  if constexpr (kType == DType::e4m3) {
    return widen_f16(e4m3_as_f16(load_signed_bytes(from)));
  } else if constexpr (kType == DType::e5m2) {
    return widen_f16(load_signed_bytes(from) << 8);
  } else if constexpr (kType == DType::f16) {
    return widen_f16(load<Shorts>(from));
  } else if constexpr (kType == DType::bf16) {
    return widen_bf16(load<Shorts>(from));
  } else {
    return {.low = load<Floats>(from), .high = load<Floats>(from + kRegisterBytes)};
  }
}

template <DType kType>
MIRGEMM_INLINE Step load_values(const uint8_t* from) {
  if constexpr (kType == DType::e4m3) return times(load_raw<kType>(from), kRawUnit<kType>);
  return load_raw<kType>(from);
}

// Magnitudes order as their bits do, with NaN above infinity.
MIRGEMM_INLINE Ints magnitude_bits(Floats values) {
  return as<Ints>(as<Words>(values) & ~kSignBit);
}

MIRGEMM_INLINE Ints is_nan(Floats values) {
  return magnitude_bits(values) > int32_t{kInfinityBits};
}

// The codes of a small IEEE-like format, as narrow_magnitude rounds them. Magnitudes above
// `largest` are taken as `largest`, and every NaN gives the positive code of all ones.
template <int kBits, int kMantissaBits, int kBias>
MIRGEMM_INLINE Words encode_small(Floats values, float largest) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr int32_t kSmallestNormal = (128 - kBias) << 23;
  constexpr int32_t kAnchor = (128 - kBias + kDropped) << 23;
  constexpr int32_t kRebiasAndRound = (1 << (kDropped - 1)) - 1 - ((127 - kBias) << 23);
  constexpr uint32_t kSign = 1U << (kBits - 1);

  const Ints unclamped = magnitude_bits(values);
  const auto limit = as<Ints>(splat(largest));
  const Ints bits = unclamped < limit ? unclamped : limit;
  const Ints subnormal = as<Ints>(as<Floats>(bits) + float_from_bits(kAnchor)) - kAnchor;
  const Ints normal = (bits + kRebiasAndRound + ((bits >> kDropped) & 1)) >> kDropped;
  const auto code = as<Words>(bits < kSmallestNormal ? subnormal : normal);
  const Words sign = (as<Words>(values) >> (32 - kBits)) & kSign;
  return is_nan(values) ? kSign - 1 : code | sign;
}

template <DType kType>
MIRGEMM_INLINE Words encode(Floats values) {
  if constexpr (kType == DType::e4m3) {
    return encode_small<8, 3, 7>(values, fp8_max(kType));
  } else if constexpr (kType == DType::e5m2) {
    return encode_small<8, 2, 15>(values, fp8_max(kType));
  } else if constexpr (kType == DType::f16) {
    constexpr float kEncodesAsInfinity = 0x1p16F;
    return encode_small<16, 10, 15>(values, kEncodesAsInfinity);
  } else {
    const auto bits = as<Words>(values);
    return is_nan(values) ? 0x7FFFU : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
}

template <DType kType>
MIRGEMM_INLINE void store_values(uint8_t* to, const Step& step) {
  if constexpr (kType == DType::f32) {
    store(to, step.low);
    store(to + kRegisterBytes, step.high);
  } else if constexpr (is_fp8(kType)) {
    store_bytes(to, narrow(encode<kType>(step.low), encode<kType>(step.high)));
  } else {
    store(to, narrow(encode<kType>(step.low), encode<kType>(step.high)));
  }
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
