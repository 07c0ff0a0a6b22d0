// The sizes of a mainloop. Plain C++, so that the planner sees the same numbers as the kernel.
#pragma once

#include "sm90/geometry.h"

namespace mirgemm::sm90 {

// bf16x3: a K step of float32 values leaves rows of half the bytes in each of its terms.
inline constexpr int kTermRowBytes = kSwizzleBytes / 2;
inline constexpr int kTermStages = 2;

// Quantizing: this many lanes cover a K step of one row, with a vector of codes each.
inline constexpr int kStepLanes = kSwizzleBytes / kVectorBytes;

// Widening: w is multiplied by an identity matrix of this size, which is the K of an FP8 wgmma.
inline constexpr int kIdentitySide = 32;

struct MainloopLayout {
  constexpr MainloopLayout(const Kernel& kernel, const Geometry& geometry)
      : promotes(kernel.mainloop == MainloopKind::promoting || kernel.is_bf16x3() ||
                 kernel.scaling == Scaling::k_loop),
        rounds(promotes && geometry.acc_cols > kWidestRound ? 2 : 1),
        burst_steps(burst_steps_of(kernel, geometry)),
        orders_bursts(burst_steps > 1 && geometry.warpgroups() > 1 && kernel.scales_in_loop()),
        overlaps_epilogue(can_overlap_epilogue(kernel, geometry)),
        helper_warps(kernel.is_bf16x3() ? kWarpgroupWarps : 0),
        term_bytes(kernel.is_bf16x3() ? kTermStages * kBf16Terms * geometry.acc_cols * kTermRowBytes
                                      : 0),
        row_lanes(geometry.consumer_warps * kWarpThreads >= 2 * kStepLanes * kernel.tile.m
                      ? 2 * kStepLanes
                      : kStepLanes),
        resident_steps(kernel.mainloop_quantizes() ? lane_steps(geometry) * row_lanes / kStepLanes
                                                   : 0),
        resident_bytes(resident_steps * kernel.tile.m * (kSwizzleBytes + kFloatBytes)),
        widened_k(kernel.widens_w() ? widened_k_of(kernel, geometry) : 0),
        identity_bytes(kernel.widens_w() ? kIdentitySide * kIdentitySide : 0) {}

  // Each K step goes into partial accumulators, which are then added to the tile's.
  bool promotes;
  int rounds;  // in which a step covers the tile's columns

  int burst_steps;     // K steps whose wgmmas and promotions overlap
  bool orders_bursts;  // the two warpgroups start their bursts in turn

  bool overlaps_epilogue;  // a tile's first pass runs during the epilogue before it

  int helper_warps;
  int term_bytes;

  // Of a quantizing mainloop: the lanes that share a row of x, and the K steps that it can keep.
  int row_lanes;
  int resident_steps;
  int resident_bytes;  // with their scales

  // Of a widening mainloop: how much of K a pass covers.
  int widened_k;
  int identity_bytes;

 private:
  // A lane holds its part of a whole row of x, in eight registers for each of these steps. Three
  // warpgroups have fewer registers.
  static constexpr int lane_steps(const Geometry& geometry) {
    return geometry.warpgroups() > 2 ? 12 : 16;
  }

  // A thread takes a register for each value of K in a pass, and a step has at least two passes.
  // Helper warps or many accumulators leave too few registers for long ones.
  static constexpr int widened_k_of(const Kernel& kernel, const Geometry& geometry) {
    const int most_accumulators = kernel.blocks_per_sm > 1 ? 32 : 128;
    const int sets = kernel.scaling == Scaling::k_loop ? 1 + (kernel.tile.k / kernel.chunk_k()) : 1;
    const bool has_room = !kernel.aligns() && sets * geometry.acc_cols / 2 <= most_accumulators;
    return has_room ? kernel.tile.k / 2 : kIdentitySide;
  }

  // That takes a second copy of a K step, which is too much for tiles that have one for each offset
  // in a block of scales. Row-major tiles whose scales are in the epilogue lose by it.
  static constexpr bool can_overlap_epilogue(const Kernel& kernel, const Geometry& geometry) {
    if (kernel.mainloop != MainloopKind::promoting) return false;
    if (kernel.scheduler != SchedulerKind::stream_k) return false;
    const bool is_wide = geometry.acc_cols == 192 || geometry.acc_cols == 256;
    return is_wide && (kernel.scales_in_loop() || kernel.swaps_ab());
  }

  // Bursts need registers for two sets of partial accumulators. Of the tiles that have them, these
  // are the ones that gain.
  static constexpr int burst_steps_of(const Kernel& kernel, const Geometry& geometry) {
    if (kernel.swaps_ab() || kernel.mainloop != MainloopKind::promoting) return 1;
    if (kernel.is_fine() || kernel.aligns() || kernel.is_grouped()) return 1;
    if (geometry.warpgroups() == 1) return 4;
    const int cols = geometry.acc_cols;
    if (kernel.scales_in_loop()) return cols >= 96 && cols <= 128 ? 2 : 1;
    return cols <= 96 ? 4 : 1;
  }
};

}  // namespace mirgemm::sm90
