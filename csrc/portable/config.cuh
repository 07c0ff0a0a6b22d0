// A portable catalogue entry as compile-time constants.
#pragma once

#include "config/catalogue.h"
#include "ptx/warp.cuh"

namespace mirgemm::portable {

template <int kId>
struct Config {
  static constexpr Kernel kKernel = kKernels[kId];

  static constexpr DType kXType = kKernel.x;
  static constexpr DType kWType = kKernel.w;
  static constexpr bool kScalesInLoop = kKernel.scaling == Scaling::k_loop;
  static constexpr bool kBf16x3 = kKernel.is_bf16x3();
  static constexpr bool kUsesFp8Mma = kKernel.family == Family::portable_fp8;
  static constexpr int kTileM = kKernel.tile.m;
  static constexpr int kTileN = kKernel.out_cols();
  static constexpr int kTileK = kKernel.tile.k;
  static constexpr int kStages = kKernel.stages;
  static constexpr int kWarps = kKernel.warps;
  static constexpr int kThreads = kWarps * ptx::kWarpSize;
};

}  // namespace mirgemm::portable
