// The sizes of a producer. Plain C++, so that the planner sees the same numbers as the kernel.
#pragma once

#include "sm90/geometry.h"

namespace mirgemm::sm90 {

inline constexpr int kMostStages = 12;

struct ProducerLayout {
  constexpr explicit ProducerLayout(const Kernel& kernel)
      : helper_warps(kernel.producer_quantizes() || kernel.aligns() ? kWarpgroupWarps : 0),
        x_rows(kernel.producer == ProducerKind::tma_for_w ? 0 : kernel.tile.m),
        can_multicast(!kernel.is_grouped() && !kernel.aligns() && !kernel.quantizes() &&
                      (!kernel.swaps_ab() || (kernel.tile.m >= 112 && kernel.tile.n >= 128))),
        takes_transposed(kernel.takes_transposed()),
        wgmma_reads_w(kernel.mainloop != MainloopKind::mixed_input),
        has_step_scales(kernel.producer_quantizes() && kernel.scales_in_loop()),
        stage_bytes((((x_rows * bytes_of(kernel.x)) + (kernel.tile.n * bytes_of(kernel.w))) *
                     kernel.tile.k) +
                    (kernel.aligns() ? kernel.tile.n * kVectorBytes : 0)),
        scale_bytes(kernel.producer_quantizes()
                        ? (kMostStages + 1 + helper_warps) * kernel.tile.m * kFloatBytes
                        : 0),
        source_bytes(kernel.gathers() ? kernel.tile.m * static_cast<int>(sizeof(uint32_t)) : 0),
        padding_bytes(kernel.aligns() ? kSwizzleBytes : 0) {}

  int helper_warps;
  int x_rows;          // in a stage
  bool can_multicast;  // operand B is large enough to share with a second block
  bool takes_transposed;
  bool wgmma_reads_w;    // from the stage, and not from the registers of threads that did
  bool has_step_scales;  // it computes a scale for each row of x in each K step
  int stage_bytes;
  int scale_bytes;    // for the scales that it computes
  int source_bytes;   // for the places of the rows that it gathers
  int padding_bytes;  // that aligning its State may take
  int stages = 0;     // as many as the other parts leave room for
};

}  // namespace mirgemm::sm90
