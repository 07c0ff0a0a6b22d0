// The tile scheduler of dense products. A cluster's first tile is given by its index in the grid.
//
// In a short call, clusters take the further tiles in turn, so each role works out its next one by
// itself. In a longer one they take them from a tile counter, so that an SM which another kernel
// holds costs only its share. Some steps before the producer needs the next tile it says so. A
// thread of the scale warps in the cluster's first block then draws it, and passes it to all roles
// through a queue. The producer cannot wait for the counter itself: consumers end a tile only once
// the first stage of the next is full.
//
// Every tile scheduler has this interface. An object of it is one role's position in the block's
// sequence of work tiles.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// As late as possible, so that the order of draws is that in which blocks become free, and yet
// early enough for the answer to come in time.
__device__ inline bool is_time_to_draw(const WorkTile& tile, uint32_t step) {
  constexpr uint32_t kLeadSteps = 6;
  return step == tile.k_end - min(tile.k_steps(), kLeadSteps);
}

template <typename TileShape>
class PersistentScheduler {
  // The producer is at most 12 stages ahead of the consumers, so no role is more than 14 tiles
  // behind the last that was drawn. A longer queue needs no barriers to say that an entry is free.
  static constexpr uint32_t kQueueSize = 16;

 public:
  using Shape = TileShape;

  static constexpr int kWarps = 0;           // that it needs for itself, to call run()
  static constexpr bool kIsGrouped = false;  // its tiles belong to experts, and end at row_end
  static constexpr bool kSplitsK = false;    // the blocks of a cluster may share one tile's K

  struct State {
    uint64_t full[kQueueSize];
    uint32_t indices[kQueueSize];
    uint64_t tile_wanted;
  };

  // `followers` threads will each make a Scheduler.
  __device__ static void init(const Params& params, State& state, uint32_t /*followers*/) {
    if (!is_dynamic(params)) return;
    for (uint64_t& barrier : state.full) cuda::ptx::mbarrier_init(&barrier, 1);
    cuda::ptx::mbarrier_init(&state.tile_wanted, 1);
  }

  // Known before the barriers are, for prefetching.
  __device__ static WorkTile first_tile(const Params& params) {
    return {output_tile(params, cuda::ptx::get_sreg_clusterid_x()), 0, params.k_steps()};
  }

  __device__ PersistentScheduler(const Params& params, State& state)
      : params_(params), state_(state) {}

  __device__ bool done() const { return index_ >= params_.scheduler.work.size(); }
  __device__ WorkTile tile() const { return {output_tile(params_, index_), 0, params_.k_steps()}; }

  // For whole warps, unless done().
  __device__ void next() {
    index_ = is_dynamic(params_) ? ptx::uniform(receive()) : index_ + clusters();
  }

  // The same for the producer thread.
  __device__ void next_alone() { index_ = is_dynamic(params_) ? receive() : index_ + clusters(); }

  // The producer calls this as it starts to load each K step.
  __device__ void on_load(const WorkTile& tile, uint32_t step) const {
    if (is_dynamic(params_) && is_time_to_draw(tile, step)) {
      cuda::ptx::mbarrier_arrive(&state_.tile_wanted);
    }
  }

  // One thread of the scale warps calls this for each tile, once it has loaded the mainloop's
  // scales. Every work tile is followed by one draw, so their number tells which draw is the last.
  __device__ void draw() const {
    if (!is_dynamic(params_) || cuda::ptx::get_sreg_cluster_ctarank() != 0) return;
    gpu::Counter& counter = *params_.scheduler.tile_counter;
    if (queued_ == 0) counter.open();
    ptx::mbarrier_wait(&state_.tile_wanted, queued_ % 2);
    const uint32_t drawn = counter.increment();

    const uint32_t index = clusters() + drawn;
    const uint32_t entry = queued_ % kQueueSize;
    state_.indices[entry] = index;
    cuda::ptx::mbarrier_arrive(&state_.full[entry]);
    if (params_.sharing_blocks > 1) {
      ptx::post_to_peer(/*rank=*/1, &state_.indices[entry], index, &state_.full[entry]);
    }
    if (drawn + 1 == params_.scheduler.work.size()) counter.close();
  }

  // For a consumer warpgroup, after the mainloop. Where the work tile is only a part of K, it adds
  // the other parts, or returns false if another block is to finish the tile.
  template <bool kIsBankSensitive>
  __device__ bool fix_up(typename Shape::Accumulators& /*acc*/, uint32_t /*warp*/) const {
    return true;
  }

 protected:
  // The blocks of a pair differ in wgmma's operand A. Where a pair overhangs y, one of them lies
  // beyond it: that block still loads its half of the operand that they share, and stores nothing.
  __device__ static OutputTile output_tile(const Params& params, uint32_t index) {
    TileIndex tile = params.scheduler.tiles[index];
    uint32_t weight = 0;
    if constexpr (Shape::kTakesSiblings) {
      const uint32_t column = tile.n;
#pragma unroll
      for (const uint32_t first : params.scheduler.first_columns) {
        if (column >= first) ++weight, tile.n = column - first;
      }
    }
    uint32_t& own = Shape::kSwapAB ? tile.n : tile.m;
    if (params.sharing_blocks > 1) own = own * 2 + cuda::ptx::get_sreg_cluster_ctarank();
    return {.row = tile.m * Shape::kM,
            .col = tile.n * Shape::kOutCols,
            .batch = tile.batch,
            .weight = weight,
            .row_end = params.m};
  }

  const Params& params_;
  uint32_t index_ = cuda::ptx::get_sreg_clusterid_x();

 private:
  __device__ static uint32_t clusters() { return cuda::ptx::get_sreg_nclusterid_x(); }

  __device__ static bool is_dynamic(const Params& params) {
    return Shape::kDrawsTiles && params.scheduler.tile_counter != nullptr;
  }

  __device__ uint32_t receive() {
    const uint32_t entry = queued_ % kQueueSize;
    ptx::mbarrier_wait(&state_.full[entry], queued_++ / kQueueSize % 2);
    return state_.indices[entry];
  }

  State& state_;
  uint32_t queued_ = 0;  // indices that have passed through the queue
};

}  // namespace mirgemm::sm90
