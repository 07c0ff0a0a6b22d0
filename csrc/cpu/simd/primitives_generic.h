// The primitives for any processor.
#pragma once

#include <cstdint>

#include "core/scalar.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"

namespace mirgemm::cpu::generic {

using Bytes = int8_t __attribute__((vector_size(kStep)));
using StepWords = uint32_t __attribute__((vector_size(2 * kRegisterBytes)));

// a * b + c, fused where the processor can.
MIRGEMM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return (a * b) + c; }

// A step of bytes, each sign-extended.
MIRGEMM_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return __builtin_convertvector(load<Bytes>(from), Shorts);
}

// A step of values below 2^8, as bytes.
MIRGEMM_INLINE void store_bytes(uint8_t* to, Shorts values) {
  store(to, __builtin_convertvector(values, Bytes));
}

// A step of values below 2^16, in one register.
MIRGEMM_INLINE Shorts narrow(Words low, Words high) {
  const StepWords both{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  return __builtin_convertvector(both, Shorts);
}

// The values of a step of bfloat16 codes.
MIRGEMM_INLINE Step widen_bf16(Shorts codes) {
  const StepWords bits = __builtin_convertvector(codes, StepWords) << 16;
  return {.low = as<Floats>(Words{bits[0], bits[1], bits[2], bits[3]}),
          .high = as<Floats>(Words{bits[4], bits[5], bits[6], bits[7]})};
}

// decode_f16 for codes in the upper half of each lane.
MIRGEMM_INLINE Floats widen_upper_f16(Words bits) {
  constexpr int32_t kSmallestNormal = 0x0400 << 13;
  constexpr int32_t kInfinity = 0x7C00 << 13;
  constexpr int32_t kRebias = (127 - 15) << 23;
  const auto code = as<Ints>((bits & ~kSignBit) >> 3);
  const Ints normal = code + kRebias + ((code >= kInfinity) & kRebias);
  const Floats subnormal = __builtin_convertvector(code, Floats) * 0x1p-37F;
  const Ints magnitude = code < kSmallestNormal ? as<Ints>(subnormal) : normal;
  return as<Floats>(as<Words>(magnitude) | (bits & kSignBit));
}

// The values of a step of float16 codes.
MIRGEMM_INLINE Step widen_f16(Shorts codes) {
  const Step upper = widen_bf16(codes);
  return {.low = widen_upper_f16(as<Words>(upper.low)),
          .high = widen_upper_f16(as<Words>(upper.high))};
}

}  // namespace mirgemm::cpu::generic
