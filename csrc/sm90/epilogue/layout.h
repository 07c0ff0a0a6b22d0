// The sizes of an epilogue. Plain C++, so that the planner sees the same numbers as the kernel.
#pragma once

#include <algorithm>

#include "sm90/geometry.h"

namespace mirgemm::sm90 {

// With swap-AB, accumulators are finished in fragments of one warp's rows of w by this many of x.
inline constexpr int kFragmentRows = 16;

struct EpilogueLayout {
  // The scales of x and of w, and the bias.
  static constexpr int operand_bytes(const Geometry& geometry) {
    return geometry.tiles_in_flight * (geometry.tile.m + (2 * geometry.tile.n)) * kFloatBytes;
  }

  // The staging for one panel of a row-major tile.
  static constexpr int panel_bytes(const Geometry& geometry) {
    return geometry.consumer_warps * kPanelAtoms * kAtomBytes;
  }

  // `spare_bytes` is what staging may take from the stages, unless it cannot do with less.
  constexpr EpilogueLayout(const Kernel& kernel, const Geometry& geometry, int spare_bytes)
      : is_mostly_bare(kernel.scales_in_loop()) {
    if (kernel.swaps_ab()) {
      has_tma_store = !kernel.is_grouped() && kernel.tile.m >= 32;
      // Where scales take the room of a stage, the tile is stored in halves.
      const bool has_many_scales = kernel.is_fine() || kernel.w_is_transposed;
      store_rows = kernel.tile.m / (has_many_scales && kernel.tile.m == 256 ? 2 : 1);
      const bool stages_whole_tile = has_tma_store && store_rows == kernel.tile.m;
      has_store_warp = stages_whole_tile && wants_store_warp(kernel, geometry);
      // A fragment fills an atom in float32, and half of one in 16 bits. A split-K reduction needs
      // one more for each warp, as its blocks' shares of the fragments are rounded up.
      const int fragments = ceil_div(store_rows, kFragmentRows);
      if (kernel.scheduler == SchedulerKind::split_k) {
        staging_atoms = fragments + 1;
      } else {
        staging_atoms = has_tma_store ? ceil_div(fragments, 2) : 1;
      }
    } else {
      // Room for all of the tile in 16 bits, if it can be had.
      const int spare_panels = spare_bytes / panel_bytes(geometry);
      store_rows = kWarpRows * (kernel.is_grouped() ? 1 : kWarpgroupWarps);
      const int panels = ceil_div(geometry.out_cols * 2, kSwizzleBytes);
      unstaged_panels = std::max(panels - spare_panels, 0);
      staging_atoms = kPanelAtoms * (panels - unstaged_panels);
      has_store_warp = unstaged_panels == 0 && wants_store_warp(kernel, geometry);
    }
    staging_bytes = geometry.consumer_warps * staging_atoms * kAtomBytes;
  }

  bool is_mostly_bare;  // the usual call leaves it no scales and no bias
  bool has_tma_store = true;
  bool has_store_warp = false;
  int store_rows = 0;     // of y, that TMA stores at once
  int staging_atoms = 0;  // for each consumer warp
  int staging_bytes = 0;
  int unstaged_panels = 0;  // of a row-major tile in 16 bits, which follow in the place of others

 private:
  static constexpr int kPanelAtoms = kWarpRows / kAtomRows;

  // Narrow tiles have too little to store. Row-major ones that promote in one round and without
  // scales lose what they gain, as their warpgroups then fall into step.
  static constexpr bool wants_store_warp(const Kernel& kernel, const Geometry& geometry) {
    const bool would_fall_into_step = kernel.mainloop == MainloopKind::promoting &&
                                      !kernel.swaps_ab() && !kernel.scales_in_loop() &&
                                      geometry.acc_cols <= kWidestRound;
    const bool is_wide = geometry.warpgroups() == 2 && geometry.acc_cols > 128;
    return kernel.scheduler == SchedulerKind::stream_k && is_wide && !would_fall_into_step;
  }
};

}  // namespace mirgemm::sm90
