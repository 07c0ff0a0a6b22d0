// Integer helpers that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MIRGEMM_HD __host__ __device__ __forceinline__
#else
#define MIRGEMM_HD inline
#endif

namespace mirgemm {

// For a >= 0 and b > 0. Never overflows, so b may be the type's largest value.
template <typename T>
MIRGEMM_HD constexpr T ceil_div(T a, decltype(+a) b) {
  return a == 0 ? 0 : ((a - 1) / b) + 1;
}

template <typename T>
MIRGEMM_HD constexpr T round_up(T a, decltype(+a) multiple) {
  return ceil_div(a, multiple) * multiple;
}

MIRGEMM_HD bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace mirgemm
