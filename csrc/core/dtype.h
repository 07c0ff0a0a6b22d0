// The element types that mirgemm reads and writes.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace mirgemm {

enum class DType : uint8_t { e4m3, e5m2, e8m0, bf16, f16, f32 };

MIRGEMM_HD constexpr bool is_fp8(DType dtype) {
  return dtype == DType::e4m3 || dtype == DType::e5m2;
}

MIRGEMM_HD constexpr bool is_float(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f32;
}

MIRGEMM_HD constexpr int bytes_of(DType dtype) {
  if (dtype == DType::f32) return 4;
  return is_float(dtype) ? 2 : 1;
}

// bf16x3: tensor cores take a float32 as the sum of this many bfloat16 terms.
inline constexpr int kBf16Terms = 3;

// The largest finite value of an FP8 format.
MIRGEMM_HD constexpr float fp8_max(DType dtype) { return dtype == DType::e4m3 ? 448.0F : 57344.0F; }

constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::e4m3: return "e4m3";
    case DType::e5m2: return "e5m2";
    case DType::e8m0: return "e8m0";
    case DType::bf16: return "bf16";
    case DType::f16: return "f16";
    case DType::f32: return "f32";
  }
  return "";
}

}  // namespace mirgemm
