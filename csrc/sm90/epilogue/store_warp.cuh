// The store warp, which sends a staged tile to memory a box at a time, while the next tile runs.
//
// All SMs end their tiles together, and L2 takes in writes far more slowly than they can make them.
// An SM's loads queue behind its stores, so a whole tile at once would starve the next K loop.
// Nothing follows a block's last tile, and the consumers store that one themselves.
#pragma once

#include "sm90/epilogue/operands.cuh"
#include "sm90/epilogue/staged_box.cuh"

namespace mirgemm::sm90 {

template <typename Shape, bool kExists>
class StoreWarp {
  static constexpr int kWarpgroups = Shape::kConsumerWarps / kWarpgroupWarps;

 public:
  struct State : OperandPipeline<Shape> {
    __device__ void init(uint32_t loader_threads) {
      OperandPipeline<Shape>::init(loader_threads, /*other_readers=*/kExists ? 1 : 0);
      if constexpr (kExists) staging.init(Shape::kConsumerThreads, 1);
    }

    PipelineBarriers<1> staging;  // full while the store warp has it
    bool has_results[kWarpgroups];
  };

  // For that warp. Each warpgroup stages so many `boxes`, and box_of(warpgroup, i) says where.
  __device__ static void run(const Params& params, State& state, uint32_t boxes, auto box_of) {
    if (!ptx::elect_one()) return;
    PipelineState operands(state.barriers);
    PipelineState staging(state.staging);
    for (Sequel sequel{.k_steps = 1}; sequel.k_steps > 0;) {
      operands.consumer_wait();
      const OutputTile tile = state.stages[0].tile;
      sequel = state.stages[0].sequel;
      operands.consumer_release();
      if (!sequel.hides_stores) continue;

      staging.consumer_wait();
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      Pace pace(sequel.k_steps, kWarpgroups * boxes);
#pragma unroll 1
      for (uint32_t warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
#pragma unroll 1
        for (uint32_t i = 0; i < boxes && state.has_results[warpgroup]; ++i) {
          pace.wait();
          store_box<Shape>(params, tile, Shape::result_of(params, tile), box_of(warpgroup, i));
          cuda::ptx::cp_async_bulk_commit_group();
        }
      }
      ptx::drain_stores();
      staging.consumer_release();
    }
  }

  // The rest is for the consumers.
  __device__ explicit StoreWarp(State& state) : state_(state), staging_(state.staging) {}

  // While they hold the tile's operands.
  __device__ bool takes_tile() const {
    return kExists && ptx::uniform(state_.stages[0].sequel.hides_stores) != 0;
  }

  // Before they write to the staging memory.
  __device__ void await_staging() const {
    if constexpr (kExists) staging_.producer_acquire();
  }

  // Afterwards, if it takes the tile. With stream-K, each warpgroup may or may not have finished
  // it.
  __device__ void hand_over(uint32_t warp, bool has_results) {
    if (threadIdx.x % kWarpgroupThreads == 0) {
      state_.has_results[warp / kWarpgroupWarps] = has_results;
    }
    staging_.producer_commit();
  }

  // In place of all that, for a warpgroup that has no results.
  __device__ void skip(uint32_t warp) {
    if (!takes_tile()) return;
    await_staging();
    hand_over(warp, /*has_results=*/false);
  }

 private:
  // Spreads the stores over three quarters of the least time that the next tile can take.
  // Neighbouring blocks take turns.
  class Pace {
   public:
    __device__ Pace(uint32_t k_steps, uint32_t stores)
        : interval_(min(k_steps, kMostSteps) * (kStepCycles * 3 / 4) / stores),
          due_(now() + blockIdx.x % kTurns * interval_ / kTurns) {}

    __device__ void wait() {
      while (static_cast<int32_t>(due_ - now()) > 0) __nanosleep(100);
      due_ += interval_;
    }

   private:
    static constexpr uint32_t kStepCycles = Shape::kTensorStepCycles;
    static constexpr uint32_t kMostSteps = 32;
    static constexpr uint32_t kTurns = 4;

    __device__ static uint32_t now() { return static_cast<uint32_t>(clock()); }

    uint32_t interval_;
    uint32_t due_;
  };

  State& state_;
  PipelineState<1> staging_;
};

}  // namespace mirgemm::sm90
