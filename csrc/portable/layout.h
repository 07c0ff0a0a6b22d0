// Shared-memory and register needs of the portable kernels. Plain C++, for the planner.
#pragma once

#include "config/kernel.h"

namespace mirgemm::portable {

// The least K that the mma kernel can give a scale of its own.
inline constexpr int kChunkK = 32;

// It is built on mainloop.cuh.
constexpr bool has_stages(const Kernel& kernel) { return kernel.stages > 0; }

// A gated kernel takes its two weights in turn. A fused epilogue reuses the stages.
constexpr int mma_shared_bytes(const Kernel& kernel) {
  constexpr int kFloatBytes = 4;
  const Tile tile{.m = kernel.tile.m, .n = kernel.out_cols(), .k = kernel.tile.k};
  const int scales = kernel.scaling == Scaling::k_loop ? tile.k / kChunkK * (tile.m + tile.n) : 0;
  const int stage_bytes =
      (((tile.m * bytes_of(kernel.x)) + (tile.n * bytes_of(kernel.w))) * tile.k) +
      (scales * kFloatBytes);
  return (kernel.stages * stage_bytes) + ((tile.m + (2 * tile.n)) * kFloatBytes);
}

// One tile of partial accumulators for each warp. Rows are padded by 4 floats against bank
// conflicts.
constexpr int stream_pitch(const Kernel& kernel) { return kernel.tile.n + 4; }

constexpr int stream_shared_bytes(const Kernel& kernel) {
  constexpr int kFloatBytes = 4;
  return kernel.warps * kernel.tile.m * stream_pitch(kernel) * kFloatBytes;
}

// One K step of x and of w as floats, in rows that are padded by 4.
constexpr int fma_shared_bytes(const Kernel& kernel) {
  constexpr int kFloatBytes = 4;
  return kernel.tile.k * ((kernel.tile.m + 4) + (kernel.tile.n + 4)) * kFloatBytes;
}

constexpr int shared_bytes(const Kernel& kernel) {
  if (has_stages(kernel)) return mma_shared_bytes(kernel);
  return kernel.family == Family::portable_stream ? stream_shared_bytes(kernel)
                                                  : fma_shared_bytes(kernel);
}

// A thread's registers on sm_90, rounded up as far as leaves room for as many blocks. No launch
// bound fixes them, so these are what CUDA 13.0 allots; tests/plan/test_occupancy.py holds them
// against the build on an H100.
constexpr int sm90_registers(const Kernel& kernel) {
  if (kernel.family == Family::portable_fma) return 64;
  if (kernel.family == Family::portable_fp8 && kernel.tile.m == 64) return 168;
  return kernel.family == Family::portable_stream && kernel.x != DType::f32 ? 128 : 256;
}

}  // namespace mirgemm::portable
