// The tile scheduler of grouped products. One warp reads the offsets, and passes each tile to the
// other roles through a pipeline. In the end it clears its share of the rows that have no expert.
//
// An expert's last tiles are shorter than the rest. Blocks that took tiles in turn would therefore
// end at different times, and those that share weights would drift too far apart for L2. So in a
// long call a block takes each further tile from a tile counter, when it is about to need one.
#pragma once

#include "cuda/routing.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename TileShape>
class GroupedScheduler {
  static constexpr int kStages = 4;

 public:
  using Shape = TileShape;

  static constexpr int kWarps = 1;
  static constexpr bool kIsGrouped = true;
  static constexpr bool kSplitsK = false;

  struct State {
    OutputTile tiles[kStages];
    PipelineBarriers<kStages> barriers;
    uint64_t tile_wanted;  // the producer arrives here near the end of each tile
  };

  __device__ static void init(State& state, uint32_t followers) {
    state.barriers.init(ptx::kWarpSize, followers);
    cuda::ptx::mbarrier_init(&state.tile_wanted, 1);
  }

  __device__ static void run(const Params& params, State& state) {
    const Routing& routing = params.scheduler.routing;
    uint32_t* const counter = params.scheduler.tile_counter;
    const uint32_t routed_rows = gpu::routed_rows(routing, params.m);
    gpu::ExpertScan<Shape::kM, Shape::kN> scan(routing, params.m, params.n);
    PipelineState pipeline(state.barriers);
    for (uint32_t index = blockIdx.x, taken = 0;; ++taken) {
      const OutputTile tile = scan.find(index);
      pipeline.producer_acquire();
      if (ptx::lane_index() == 0) state.tiles[pipeline.stage()] = tile;
      pipeline.producer_commit();
      if (tile.row_end == 0) break;
      if (counter == nullptr) {
        index += gridDim.x;
      } else {
        ptx::mbarrier_wait(&state.tile_wanted, taken % 2);
        index = gridDim.x + ptx::uniform(ptx::lane_index() == 0 ? atomicAdd(counter, 1) : 0);
      }
    }
    gpu::clear(params.epilogue.y, params.y_index(0, routed_rows, 0), params.y_index(0, params.m, 0),
               blockIdx.x * ptx::kWarpSize + ptx::lane_index(), gridDim.x * ptx::kWarpSize);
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

  // Asks for the next tile as late as possible, such that the answer still comes in time.
  __device__ void on_load(uint32_t step) const {
    constexpr uint32_t kLeadSteps = 6;
    if (step + kLeadSteps == max(params_.k_steps(), kLeadSteps)) {
      cuda::ptx::mbarrier_arrive(&state_.tile_wanted);
    }
  }

 private:
  const Params& params_;
  State& state_;
  PipelineState<kStages> pipeline_;
};

}  // namespace mirgemm::sm90
