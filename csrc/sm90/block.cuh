// What the warps of one block share: its configuration, its shared memory and its work.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/origin.h"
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

  static constexpr bool kSwapped = kLayout.is_swapped;
  static constexpr DType kXType = kKernels[kId].x;
  static constexpr DType kWType = kKernels[kId].w;
  static constexpr bool kHasScales = kKernels[kId].scaling != Scaling::none;
  static constexpr bool kScalesInLoop = kKernels[kId].scales_in_loop();
  static constexpr bool kIsFine = kKernels[kId].is_fine();
  static constexpr bool kHasSlabs = kScalesInLoop && !kIsFine;
  static constexpr bool kIsFast = kKernels[kId].is_fast;
  static constexpr bool kAlternates = kKernels[kId].alternates;
  static constexpr bool kAligns = kKernels[kId].aligns;
  static constexpr bool kScalesOperand = kKernels[kId].scaling == Scaling::operand;
  static constexpr bool kQuantizes = kKernels[kId].quantizes;
  static constexpr bool kGrouped = kKernels[kId].grouped;
  static constexpr bool kSplits = kKernels[kId].splits;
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
  static constexpr int kSumCols = kLayout.sum_cols;
  static constexpr int kTeams = kLayout.teams;
  static constexpr int kTeamWarps = kConsumerWarps / kTeams;
  static constexpr int kStrips = kTeams;                // of 64 rows, that one warpgroup takes
  static constexpr int kSums = kStrips * kSumCols / 2;  // of one thread
  static constexpr bool kPromotes = kLayout.promotes;
  static constexpr int kRounds = kLayout.rounds;
  static constexpr int kRoundCols = kLayout.sum_cols / kRounds;
  static constexpr int kBurstSteps = kLayout.burst_steps;
  static constexpr bool kOrdersBursts = kLayout.orders_bursts;
  static constexpr int kChunkK = kKernels[kId].chunk_k();
  static constexpr int kChunks = kTileK / kChunkK;
  static constexpr int kXGroups = kLayout.x_groups;
  static constexpr int kWGroups = kLayout.w_groups;
  static constexpr int kSlabChunks = kLayout.slab_chunks;
  static constexpr int kSlabSteps = kIsFine ? kSlabChunks / kChunks : sm90::kSlabSteps;
  static constexpr int kSegmentRows = kLayout.segment_rows;
  static constexpr int kPhases = kLayout.phases;
  static constexpr int kSegments = kLayout.segments;
  static constexpr int kSlabCells = kLayout.slab_rows * kSlabSteps;
  static constexpr int kBands = kTileM / kPatchRows;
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
                    (kSplits ? kSplitterWarps : 0) + (kAligns ? kAlignerWarps : 0));
  static_assert(!kAlternates || (kIsFast && !kGrouped && kTileM == 2 * kGroupWarps * kWarpRows));
  static_assert(kWRowBytes == kSwizzleBytes || (kWRowBytes == kSwizzleBytes / 2 && kXPanels == 1));
};

using gpu::Origin;

template <typename C>
struct alignas(kVectorBytes) EpilogueData {
  float x_scales[C::kTileM];
  float w_scales[C::kTileN];
  float bias[C::kTileN];
  Origin origin;  // worked out by the scale warps
};

template <typename C>
struct alignas(kAtomBytes) SharedMemory {
  struct Stage {
    uint8_t x[C::kXPanels][C::kXPanelBytes];
    uint8_t w[C::kTileN * C::kWRowBytes];
  };

  using Parts = uint8_t[kPartSlots][kFloatParts][C::kSumCols * kPartRowBytes];

  struct Slabs {
    float x[std::max(kSlabSlots * C::kSlabCells, 4)];  // see SlabOrder
    float w[kSlabSlots * kSlabSteps][round_up(C::kSegments, 4)];
    uint32_t phases[kSlabSlots];
  };

  using Cells = float[kSlabSlots][C::kWGroups + C::kXGroups][C::kSlabChunks][kPlateLines];

  struct alignas(kVectorBytes) QuantizerData {
    uint32_t amax_bits[C::kTileM][kQuantizerWarps];
    float loop_scales[C::kStages][C::kTileM];
    float epilogue_scales[C::kTileM];
  };

  Stage stages[C::kStages];
  uint8_t staging[C::kConsumerWarps][C::kStagingAtoms][kAtomBytes];
  union {
    std::conditional_t<C::kSplits, Parts, uint64_t> parts;
    std::conditional_t<C::kHasSlabs, Slabs, uint64_t> slabs;
    std::conditional_t<C::kIsFine, Cells, uint64_t> cells;
  };
  // So aligned, a row's overflow lies in the banks of its first vector, which is not read with it.
  alignas(C::kAligns ? kSwizzleBytes : kVectorBytes)
      std::conditional_t<C::kAligns, uint4[C::kStages][C::kTileN], uint64_t> overflow;
  std::conditional_t<C::kQuantizes, QuantizerData, uint64_t> quantizer;
  EpilogueData<C> epilogues[C::kTeams];
  Origin origins[kOriginSlots];

  RingBarriers<C::kStages> stage_ring;
  RingBarriers<kSlabSlots> slab_ring;
  union {
    RingBarriers<kPartSlots> part_ring;
    RingBarriers<1> turn_ring;  // no kernel has both
  };
  RingBarriers<C::kTeams> epilogue_ring;
  RingBarriers<kOriginSlots> origin_ring;
  uint64_t tile_wanted;
  uint64_t exchange_full;
};

// A thread's sums in one strip of the tile, laid out as ptx::wgmma's.
template <typename C>
using StripSums = float[C::kSumCols / 2];

template <typename C>
__device__ inline StripSums<C>& strip_of(float (&sums)[C::kSums], int strip) {
  return reinterpret_cast<StripSums<C>*>(sums)[strip];
}

// The K steps that this block takes of each of its tiles.
template <typename C>
__device__ inline StepRange own_steps(const Params& params) {
  if constexpr (!C::kCanSplit) return {.first = 0, .count = params.split.steps()};
  return params.split[params.split.parts() > 1 ? cuda::ptx::get_sreg_cluster_ctarank() : 0];
}

}  // namespace mirgemm::sm90
