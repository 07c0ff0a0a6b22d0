// The tile scheduler of dense products. Clusters take the schedule's tiles in turn, so each role
// can work out its next tile by itself, and there is nothing in shared memory.
//
// Every tile scheduler has this interface. An object of it is one role's position in the block's
// sequence of work tiles.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename TileShape>
class PersistentScheduler {
 public:
  using Shape = TileShape;

  static constexpr int kWarps = 0;           // that it needs for itself, to call run()
  static constexpr bool kIsGrouped = false;  // its tiles belong to experts, and end at row_end
  static constexpr bool kSplitsK = false;    // the blocks of a cluster may share one tile's K

  struct State {};

  // `followers` threads will each make a Scheduler.
  __device__ static void init(State& /*state*/, uint32_t /*followers*/) {}

  // Known before the barriers are, for prefetching.
  __device__ static WorkTile first_tile(const Params& params) {
    return tile_at(params, cuda::ptx::get_sreg_clusterid_x());
  }

  __device__ PersistentScheduler(const Params& params, State& /*state*/) : params_(params) {}

  __device__ bool done() const { return index_ >= params_.scheduler.tiles.size(); }
  __device__ WorkTile tile() const { return tile_at(params_, index_); }
  __device__ void next() { index_ += cuda::ptx::get_sreg_nclusterid_x(); }

  // The producer calls this as it starts to load each K step.
  __device__ void on_load(uint32_t /*step*/) const {}

 private:
  // The blocks of a pair differ in wgmma's operand A. Where a pair overhangs y, one of them lies
  // beyond it: that block still loads its half of the operand that they share, and stores nothing.
  __device__ static WorkTile tile_at(const Params& params, uint32_t index) {
    TileIndex tile = params.scheduler.tiles[index];
    uint32_t& own = Shape::kSwapAB ? tile.n : tile.m;
    if (params.sharing_blocks > 1) own = own * 2 + cuda::ptx::get_sreg_cluster_ctarank();
    const OutputTile output{.row = tile.m * Shape::kM,
                            .col = tile.n * Shape::kN,
                            .batch = tile.batch,
                            .row_end = params.m};
    return {output, 0, params.k_steps()};
  }

  const Params& params_;
  uint32_t index_ = cuda::ptx::get_sreg_clusterid_x();
};

}  // namespace mirgemm::sm90
