// What the warps of one block share: its configuration, its shared memory and its work.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "core/work_tile.h"
#include "plan/catalogue.h"
#include "ptx/warp.cuh"
#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/pipeline.cuh"

namespace mirgemm::sm90 {

inline constexpr int kQuantizerGroup = 2;  // for ptx::sync_warpgroup, beside one of consumers

// A catalogue entry as compile-time constants.
template <int kId>
struct Config {
  static constexpr Layout kLayout{kKernels[kId]};

  static constexpr bool kSwapAB = kLayout.swaps_ab;
  static constexpr DType kXType = kKernels[kId].x;
  static constexpr DType kWType = kKernels[kId].w;
  static constexpr bool kHasScales = kKernels[kId].scaling != Scaling::none;
  static constexpr bool kScalesInLoop = kKernels[kId].scales_in_loop();
  static constexpr bool kIsFine = kKernels[kId].is_fine();
  static constexpr bool kHasSlabs = kScalesInLoop && !kIsFine;
  static constexpr bool kIsFast = kKernels[kId].is_fast;
  static constexpr bool kPingPong = kKernels[kId].pingpong;
  static constexpr bool kAligns = kKernels[kId].aligns;
  static constexpr bool kScalesOperand = kKernels[kId].scaling == Scaling::operand;
  static constexpr bool kQuantizes = kKernels[kId].quantizes;
  static constexpr bool kGrouped = kKernels[kId].grouped;
  static constexpr bool kBf16x3 = kKernels[kId].bf16x3;
  static constexpr bool kTakesTransposed = kKernels[kId].takes_transposed();
  static constexpr int kTileM = kKernels[kId].tile.m;
  static constexpr int kTileN = kKernels[kId].tile.n;
  static constexpr int kTileK = kKernels[kId].tile.k;
  static constexpr int kThreads = kKernels[kId].warps * ptx::kWarpSize;
  static constexpr int kBlocksPerSm = kKernels[kId].blocks_per_sm;

  static constexpr int kScaleWarps = kProducerWarps - (kGrouped ? 2 : 1);
  static constexpr int kScaleThreads = kScaleWarps * ptx::kWarpSize;
  static constexpr int kWarpRows = kLayout.warp_rows;
  static constexpr int kConsumerWarps = kLayout.consumer_warps;
  static constexpr int kConsumerThreads = kConsumerWarps * ptx::kWarpSize;
  static constexpr int kAccCols = kLayout.acc_cols;
  static constexpr int kTeams = kLayout.teams;
  static constexpr int kTeamWarps = kConsumerWarps / kTeams;
  static constexpr int kStrips = kTeams;  // of 64 rows, that one warpgroup takes
  static constexpr int kAccumulators = kStrips * kAccCols / 2;  // of one thread
  static constexpr bool kPromotes = kLayout.promotes;
  static constexpr int kRounds = kLayout.rounds;
  static constexpr int kRoundCols = kLayout.acc_cols / kRounds;
  static constexpr int kBurstSteps = kLayout.burst_steps;
  static constexpr bool kOrdersBursts = kLayout.orders_bursts;
  static constexpr int kChunkK = kKernels[kId].chunk_k();
  static constexpr int kChunks = kTileK / kChunkK;
  static constexpr int kXGroups = kLayout.x_groups;
  static constexpr int kWGroups = kLayout.w_groups;
  static constexpr int kSlabChunks = kLayout.slab_chunks;
  static constexpr int kScaleTileSteps = kIsFine ? kSlabChunks / kChunks : sm90::kScaleTileSteps;
  static constexpr int kSegmentRows = kLayout.segment_rows;
  static constexpr int kOffsets = kLayout.phases;
  static constexpr int kSegments = kLayout.segments;
  static constexpr int kSlabCells = kLayout.slab_rows * kScaleTileSteps;
  static constexpr int kBands = kTileM / kFragmentRows;
  static constexpr bool kCanPair = kLayout.can_pair;
  static constexpr bool kCanSplit = kLayout.can_split;
  static constexpr bool kStagesTile = kLayout.stages_tile;
  static constexpr int kStoreRows = kLayout.store_rows;
  static constexpr int kStages = kLayout.stages;
  static constexpr int kStagingAtoms = kLayout.staging_atoms;

  // A tile of x is this many panels of 128-byte rows, side by side along K.
  static constexpr int kXPanels = kTileK * bytes_of(kXType) / kSwizzleBytes;
  static constexpr int kXPanelBytes = kTileM * kSwizzleBytes;
  static constexpr int kWRowBytes = kTileK * bytes_of(kWType);

  static_assert(kKernels[kId].warps ==
                kProducerWarps + kConsumerWarps + (kQuantizes ? kQuantizerWarps : 0) +
                    (kBf16x3 ? kSplitterWarps : 0) + (kAligns ? kAlignerWarps : 0));
  static_assert(!kPingPong || (kIsFast && !kGrouped && kTileM == 2 * kGroupWarps * kWarpRows));
  static_assert(kWRowBytes == kSwizzleBytes || (kWRowBytes == kSwizzleBytes / 2 && kXPanels == 1));
};

template <typename C>
struct alignas(kVectorBytes) EpilogueData {
  float x_scales[C::kTileM];
  float w_scales[C::kTileN];
  float bias[C::kTileN];
  WorkTile origin;  // worked out by the scale warps
};

template <typename C>
struct alignas(kAtomBytes) SharedMemory {
  struct Stage {
    uint8_t x[C::kXPanels][C::kXPanelBytes];
    uint8_t w[C::kTileN * C::kWRowBytes];
  };

  using Parts = uint8_t[kTermStages][kBf16Terms][C::kAccCols * kTermRowBytes];

  struct Slabs {
    float x[std::max(kScaleStages * C::kSlabCells, 4)];  // see SlabOrder
    float w[kScaleStages * kScaleTileSteps][round_up(C::kSegments, 4)];
    uint32_t phases[kScaleStages];
  };

  using Cells = float[kScaleStages][C::kWGroups + C::kXGroups][C::kSlabChunks][kPlateLines];

  struct alignas(kVectorBytes) QuantizerData {
    uint32_t amax_bits[C::kTileM][kQuantizerWarps];
    float loop_scales[C::kStages][C::kTileM];
    float epilogue_scales[C::kTileM];
  };

  Stage stages[C::kStages];
  uint8_t staging[C::kConsumerWarps][C::kStagingAtoms][kAtomBytes];
  union {
    std::conditional_t<C::kBf16x3, Parts, uint64_t> parts;
    std::conditional_t<C::kHasSlabs, Slabs, uint64_t> slabs;
    std::conditional_t<C::kIsFine, Cells, uint64_t> cells;
  };
  // So aligned, a row's overflow lies in the banks of its first vector, which is not read with it.
  alignas(C::kAligns ? kSwizzleBytes : kVectorBytes)
      std::conditional_t<C::kAligns, uint4[C::kStages][C::kTileN], uint64_t> overflow;
  std::conditional_t<C::kQuantizes, QuantizerData, uint64_t> quantizer;
  EpilogueData<C> epilogues[C::kTeams];
  WorkTile origins[kWorkTileStages];

  PipelineBarriers<C::kStages> stage_ring;
  PipelineBarriers<kScaleStages> slab_ring;
  union {
    PipelineBarriers<kTermStages> part_ring;
    PipelineBarriers<1> turn_ring;  // no kernel has both
  };
  PipelineBarriers<C::kTeams> epilogue_ring;
  PipelineBarriers<kWorkTileStages> origin_ring;
  uint64_t tile_wanted;
  uint64_t reduction_full;
};

// A thread's sums in one strip of the tile, laid out as ptx::wgmma's.
template <typename C>
using WarpTileAccumulators = float[C::kAccCols / 2];

template <typename C>
__device__ inline WarpTileAccumulators<C>& strip_of(float (&sums)[C::kAccumulators], int strip) {
  return reinterpret_cast<WarpTileAccumulators<C>*>(sums)[strip];
}

// The K steps that this block takes of each of its tiles.
template <typename C>
__device__ inline StepRange own_steps(const Params& params) {
  if constexpr (!C::kCanSplit) return {.first = 0, .count = params.split.steps()};
  return params.split[params.split.parts() > 1 ? cuda::ptx::get_sreg_cluster_ctarank() : 0];
}

}  // namespace mirgemm::sm90
