// The tiles that a block takes, one after another. Each role walks them for itself.
#pragma once

#include "cuda/routing.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90 {

// Clusters take the schedule's entries in turn.
template <typename C>
class PersistentScheduler {
 public:
  __device__ PersistentScheduler(const Params& params, SharedMemory<C>& /*shared*/)
      : params_(params) {}

  __device__ bool done() const { return index_ >= params_.tiles.size(); }
  __device__ void next() { index_ += cuda::ptx::get_sreg_nclusterid_x(); }
  __device__ void begin_loading(uint32_t /*step*/) const {}

  // The blocks of a pair differ in wgmma's 64-row operand. Where a pair overhangs y, one of them
  // lies beyond it: that block still loads its half of the operand that they share, and stores
  // nothing.
  __device__ WorkTile origin() const {
    TileIndex tile = params_.tiles[index_];
    uint32_t& own = C::kSwapAB ? tile.n : tile.m;
    if (params_.sharing_blocks > 1) own = own * 2 + cuda::ptx::get_sreg_cluster_ctarank();
    return {.row = tile.m * C::kTileM,
            .col = tile.n * C::kTileN,
            .batch = tile.batch,
            .row_end = params_.m};
  }

 private:
  const Params& params_;
  uint32_t index_ = cuda::ptx::get_sreg_clusterid_x();
};

// Follows the scheduler through the origin ring.
template <typename C>
class GroupedScheduler {
 public:
  __device__ GroupedScheduler(const Params& params, SharedMemory<C>& shared)
      : params_(params), shared_(shared), ring_(shared.origin_ring) {
    ring_.consumer_wait();
  }

  __device__ bool done() const { return origin().row_end == 0; }
  __device__ WorkTile origin() const { return shared_.origins[ring_.slot()]; }

  __device__ void next() {
    ring_.consumer_release();
    ring_.consumer_wait();
  }

  // For the producer. It asks for the next tile as late as lets the answer come in time.
  __device__ void begin_loading(uint32_t step) const {
    constexpr uint32_t kLeadSteps = 6;
    if (step + kLeadSteps == max(params_.split.steps(), kLeadSteps)) {
      cuda::ptx::mbarrier_arrive(&shared_.tile_wanted);
    }
  }

 private:
  const Params& params_;
  SharedMemory<C>& shared_;
  PipelineState<kWorkTileStages> ring_;
};

template <typename C>
using TileScheduler = std::conditional_t<C::kGrouped, GroupedScheduler<C>, PersistentScheduler<C>>;

// The scheduler warp of a grouped kernel. It alone reads the offsets, and then clears its share of
// the rows that have no expert.
//
// An expert's last tiles are shorter than the rest. Blocks that took tiles in turn would therefore
// end at different times, and those that share weights would drift too far apart for L2. So in a
// long call each block draws a ticket for its next tile when it is about to need one.
template <typename C>
__device__ inline void schedule_tiles(const Params& params, SharedMemory<C>& shared) {
  const uint32_t routed_rows = gpu::routed_rows(params.routing, params.m);
  gpu::ExpertScan<C::kTileM, C::kTileN> scan(params.routing, params.m, params.n);
  PipelineState ring(shared.origin_ring);
  for (uint32_t index = blockIdx.x, turn = 0;; ++turn) {
    const WorkTile origin = scan.find(index);
    ring.producer_acquire();
    if (ptx::lane_index() == 0) shared.origins[ring.slot()] = origin;
    ring.producer_commit();
    if (origin.row_end == 0) break;
    if (params.tile_counter == nullptr) {
      index += gridDim.x;
    } else {
      ptx::mbarrier_wait(&shared.tile_wanted, turn % 2);
      index =
          gridDim.x + ptx::uniform(ptx::lane_index() == 0 ? atomicAdd(params.tile_counter, 1) : 0);
    }
  }
  gpu::clear(params.y, params.y_index(0, routed_rows, 0), params.y_index(0, params.m, 0),
             blockIdx.x * ptx::kWarpSize + ptx::lane_index(), gridDim.x * ptx::kWarpSize);
}

}  // namespace mirgemm::sm90
