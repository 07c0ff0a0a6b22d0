// What the warps of one block share: its configuration, its shared memory and its tiles.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "plan/catalogue.h"
#include "ptx/warp.cuh"
#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/pipeline.cuh"

namespace mirgemm::sm90 {

inline constexpr int kProducerWarps = 4;
inline constexpr int kScaleWarps = kProducerWarps - 1;

// A catalogue entry as compile-time constants.
template <int kId>
struct Config {
  static constexpr Layout kLayout{kKernels[kId]};

  static constexpr DType kXType = kKernels[kId].x;
  static constexpr DType kWType = kKernels[kId].w;
  static constexpr bool kScalesInLoop = kKernels[kId].scaling == Scaling::k_loop;
  static constexpr int kTileM = kKernels[kId].tile.m;
  static constexpr int kTileN = kKernels[kId].tile.n;
  static constexpr int kTileK = kKernels[kId].tile.k;
  static constexpr int kStages = kKernels[kId].stages;
  static constexpr int kThreads = kKernels[kId].warps * ptx::kWarpSize;

  static constexpr int kRounds = kLayout.rounds;
  static constexpr int kRoundCols = kLayout.round_cols;
  static constexpr int kSegmentCols = kLayout.segment_cols;
  static constexpr int kSegments = kLayout.segments;
  static constexpr int kStagingAtoms = kLayout.staging_atoms;

  static_assert(kKernels[kId].warps == kProducerWarps + kConsumerWarps);
  static_assert(kTileM == kConsumerWarps * kWarpRows && kTileK == kSwizzleBytes);
  static_assert(kStagingAtoms >= 2);
};

// A tile's first row and column. The row may lie beyond the output, where a cluster overhangs it:
// such a block still loads its half of w for its peer, and stores nothing.
struct Origin {
  uint32_t row;
  uint32_t col;
};

template <typename C>
struct EpilogueData {
  float x_scales[C::kTileM];
  float w_scales[C::kTileN];
  float bias[C::kTileN];
  Origin origin;  // worked out by the scale warps, which have the time to divide
};

template <typename C>
struct alignas(kAtomBytes) SharedMemory {
  struct Stage {
    uint8_t x[C::kTileM * C::kTileK];
    uint8_t w[C::kTileN * C::kTileK];
  };

  struct Slabs {
    float x[kSlabSlots * C::kTileM * kSlabSteps];  // in Params::x_slab_order
    float w[kSlabSlots * kSlabSteps][round_up(C::kSegments, 4)];
  };

  Stage stages[C::kStages];
  uint8_t staging[kConsumerWarps][C::kStagingAtoms][kAtomBytes];
  std::conditional_t<C::kScalesInLoop, Slabs, uint64_t> slabs;
  EpilogueData<C> epilogue;

  RingBarriers<C::kStages> stage_ring;
  RingBarriers<kSlabSlots> slab_ring;
  RingBarriers<1> epilogue_ring;
};

// Clusters take the schedule's entries in turn.
class TileWalk {
 public:
  __device__ explicit TileWalk(const Params& params) : params_(params) {}

  __device__ bool done() const { return index_ >= params_.schedule.size(); }
  __device__ void next() { index_ += cuda::ptx::get_sreg_nclusterid_x(); }

  template <typename C>
  __device__ Origin origin() const {
    const TileIndex tile = params_.schedule[index_];
    const uint32_t rank = cuda::ptx::get_sreg_cluster_ctarank();
    return {.row = (tile.m * params_.cluster_blocks + rank) * C::kTileM, .col = tile.n * C::kTileN};
  }

 private:
  const Params& params_;
  uint32_t index_ = cuda::ptx::get_sreg_clusterid_x();
};

}  // namespace mirgemm::sm90
