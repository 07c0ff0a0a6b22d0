// Warp-level matrix multiplication.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace mirgemm::ptx {

// a[16 x 16] * b[8 x 16]^T is added to the accumulators. A thread gives four values of K, as two
// pairs, from rows lane / 4 and lane / 4 + 8 of a and from row lane / 4 of b. For each of those
// rows of a it holds the accumulators with rows 2 * (lane % 4) and 2 * (lane % 4) + 1 of b.
template <DType kType>
__device__ inline void mma(float2& top_sums, float2& bottom_sums, uint2 a_top, uint2 a_bottom,
                           uint2 b) {
  static_assert(kType == DType::bf16 || kType == DType::f16);
#define MIRGEMM_MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(top_sums.x), "+f"(top_sums.y), "+f"(bottom_sums.x), "+f"(bottom_sums.y) \
      : "r"(a_top.x), "r"(a_bottom.x), "r"(a_top.y), "r"(a_bottom.y), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::bf16) {
    MIRGEMM_MMA("bf16");
  } else {
    MIRGEMM_MMA("f16");
  }
#undef MIRGEMM_MMA
}

#if __CUDA_ARCH__ >= 890
inline constexpr bool kHasFp8Mma = true;
#else
inline constexpr bool kHasFp8Mma = false;
#endif

// mma for e4m3 operands. K is 32, and a thread gives eight values of each row.
__device__ inline void mma_e4m3(float2& top_sums, float2& bottom_sums, uint2 a_top, uint2 a_bottom,
                                uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(top_sums.x), "+f"(top_sums.y), "+f"(bottom_sums.x), "+f"(bottom_sums.y)
      : "r"(a_top.x), "r"(a_bottom.x), "r"(a_top.y), "r"(a_bottom.y), "r"(b.x), "r"(b.y));
}

}  // namespace mirgemm::ptx
