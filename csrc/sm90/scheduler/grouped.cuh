// The tile scheduler of grouped products. One warp reads the offsets, and passes each tile to the
// other roles through a pipeline. In between it clears the rows that have no expert.
//
// An expert's last tiles are shorter than the rest. Blocks that took tiles in turn would therefore
// end at different times, and those that share weights would drift too far apart for L2. So a block
// takes each further tile from a tile counter, when it is about to need one.
#pragma once

#include "cuda/routing.cuh"
#include "sm90/scheduler/persistent.cuh"
#include "sm90/scheduler/unrouted_rows.cuh"

namespace mirgemm::sm90 {

template <typename TileShape>
class GroupedScheduler {
  static constexpr int kStages = 4;

 public:
  using Shape = TileShape;

  static constexpr int kWarps = 1;
  static constexpr bool kIsGrouped = true;
  static constexpr bool kSplitsK = false;
  static constexpr bool kBriefs = false;

  struct State {
    OutputTile tiles[kStages];
    PipelineBarriers<kStages> barriers;
    uint64_t tile_wanted;  // the producer arrives here near the end of each tile
  };

  __device__ static void init(const Params& /*params*/, State& state, uint32_t followers) {
    state.barriers.init(ptx::kWarpSize, followers);
    cuda::ptx::mbarrier_init(&state.tile_wanted, 1);
  }

  __device__ static void run(const Params& params, State& state) {
    const Routing& routing = params.scheduler.routing;
    gpu::Counter* const counter = params.scheduler.tile_counter;
    const bool is_leader = ptx::lane_index() == 0;
    const uint32_t routed_rows =
        routing.skips_unrouted ? params.m : gpu::routed_rows(routing, params.m);
    gpu::ExpertScan<Shape::kM, Shape::kOutCols> scan(routing, params.m, params.n());
    PipelineState pipeline(state.barriers);
    const auto pass_on = [&](uint32_t index) {
      const OutputTile tile = scan.find(index);
      pipeline.producer_acquire();
      if (is_leader) state.tiles[pipeline.stage()] = tile;
      pipeline.producer_commit();
      return tile.row_end > 0;
    };

    uint32_t index = blockIdx.x;
    bool exists = pass_on(index);
    UnroutedRows zeros(params, routed_rows);
    if (counter != nullptr && exists && is_leader) counter->open();
    for (uint32_t taken = 0; exists; ++taken) {
      if (counter == nullptr) {
        index += gridDim.x;
      } else {
        zeros.clear_until(&state.tile_wanted, taken % 2);
        ptx::mbarrier_wait(&state.tile_wanted, taken % 2);
        index = gridDim.x + ptx::uniform(is_leader ? counter->increment() : 0);
      }
      exists = pass_on(index);
      // Every tile is followed by one draw, so their number tells which draw is the last.
      const bool is_last_draw =
          counter != nullptr && !exists && index + 1 == gridDim.x + scan.tiles();
      if (is_last_draw && is_leader) counter->close();
    }
    while (zeros.are_left()) zeros.clear_piece();
  }

  __device__ GroupedScheduler(const Params& params, State& state)
      : params_(params), state_(state), pipeline_(state.barriers) {
    pipeline_.consumer_wait();
  }

  __device__ bool done() const { return tile().row_end == 0; }
  __device__ WorkTile tile() const {
    return {state_.tiles[pipeline_.stage()], 0, params_.k_steps()};
  }

  __device__ void next() {
    pipeline_.consumer_release();
    pipeline_.consumer_wait();
  }

  __device__ void next_alone() { next(); }

  template <bool kIsBankSensitive>
  __device__ bool fix_up(typename Shape::Accumulators& /*acc*/, uint32_t /*warp*/) const {
    return true;
  }

  __device__ uint32_t asking_step(const WorkTile& tile) const {
    return params_.scheduler.tile_counter != nullptr ? step_to_draw_at(tile) : tile.k_end;
  }

  __device__ void ask_for_next() const { cuda::ptx::mbarrier_arrive(&state_.tile_wanted); }

  __device__ void draw() const {}

 private:
  const Params& params_;
  State& state_;
  PipelineState<kStages> pipeline_;
};

}  // namespace mirgemm::sm90
