// How the parts of a Hopper kernel share a block's warps and shared memory.
//
// Stores are slow when all SMs make them at once. So the widest tiles give up their fourth stage to
// hold the whole result, and prefetch w into L2 instead. Grouped and deep kernels keep the stage,
// as their weights mostly come from memory, where that prefetch costs a tenth of the speed.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "config/candidate.h"
#include "sm90/epilogue/layout.h"
#include "sm90/mainloop/layout.h"
#include "sm90/mainloop/scales/layout.h"
#include "sm90/producer/layout.h"

namespace mirgemm::sm90 {

// Of an SM's shared memory, the driver takes a little for each block.
inline constexpr int kSmSharedBytes = 228 * 1024;
inline constexpr int kDriverSharedBytes = 1024;

struct Layout {
  constexpr explicit Layout(const Kernel& kernel)
      : geometry(kernel),
        producer(kernel),
        scales(kernel, geometry),
        mainloop(kernel, geometry),
        epilogue(kernel, geometry, room(kernel) - (least_stages(kernel) * producer.stage_bytes)),
        warps(kWarpgroupWarps + geometry.consumer_warps + producer.helper_warps +
              mainloop.helper_warps) {
    producer.stages =
        std::min(kMostStages, (room(kernel) - epilogue.staging_bytes) / producer.stage_bytes);
    shared_bytes =
        round_up(fixed_bytes() + (producer.stages * producer.stage_bytes) + epilogue.staging_bytes,
                 kAtomBytes);
  }

  Geometry geometry;
  ProducerLayout producer;
  ScaleLayout scales;
  MainloopLayout mainloop;
  EpilogueLayout epilogue;
  int warps;
  int shared_bytes = 0;

 private:
  // A deep kernel has all the stages that leave it one panel of staging. Few tiles share an
  // expert's weights, so those seldom come from L2, and need one stage more than others.
  [[nodiscard]] constexpr int least_stages(const Kernel& kernel) const {
    const int panel_bytes = EpilogueLayout::panel_bytes(geometry);
    if (kernel.is_deep) return (room(kernel) - panel_bytes) / producer.stage_bytes;
    return kernel.is_grouped() ? 4 : 3;
  }

  [[nodiscard]] constexpr int fixed_bytes() const {
    constexpr int kBarrierBytes = 320;
    constexpr int kQueueEntryBytes = 24;
    const int barrier_bytes = kBarrierBytes + (geometry.queued_tiles * kQueueEntryBytes);
    return producer.scale_bytes + producer.source_bytes + producer.padding_bytes + scales.bytes +
           mainloop.term_bytes + mainloop.resident_bytes + mainloop.identity_bytes +
           EpilogueLayout::operand_bytes(geometry) + barrier_bytes;
  }

  // For the producer's stages and the epilogue's staging.
  [[nodiscard]] constexpr int room(const Kernel& kernel) const {
    return (kSmSharedBytes / kernel.blocks_per_sm) - kDriverSharedBytes - fixed_bytes();
  }
};

// Of a Hopper candidate.
inline const Layout& layout_of(const Candidate& candidate) {
  static const auto layouts = [] {
    std::array<std::optional<Layout>, kKernels.size()> table;
    for (size_t id = 0; id < table.size(); ++id) {
      if (kKernels[id].is_hopper()) table[id].emplace(kKernels[id]);
    }
    return table;
  }();
  return *layouts[candidate.kernel_id];  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace mirgemm::sm90
