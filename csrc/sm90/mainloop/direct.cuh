// The mainloop for 16-bit and TF32 operands, and for FP8 with accum="fast". The tensor cores read
// both operands from the stages and accumulate all of K, so a warp only queues wgmmas, one step
// ahead.
#pragma once

#include "sm90/mainloop/base.cuh"
#include "sm90/mainloop/pingpong.cuh"
#include "sm90/mainloop/scales/none.cuh"

namespace mirgemm::sm90 {

// `Order` is InOrder or PingPong.
template <typename Producer, typename Order>
class DirectMainloop : public MainloopBase<NoScales<typename Producer::Shape>> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;

 public:
  static constexpr bool kCanSkip = !Shape::kSwapAB && Shape::kTilesInFlight == 1;

  struct State : MainloopBase<NoScales<Shape>>::State {
    typename Order::State order;
  };

  __device__ static void init(State& state, uint32_t /*loader_threads*/) {
    Order::init(state.order);
  }

  __device__ DirectMainloop(const Params& params, Shared<Producer> stages, State& state,
                            uint32_t warp)
      : transposed_(StageReader<Producer>::transposed(params)),
        stages_(params, stages, warp),
        order_(state.order, warp, stages_, params.k_steps()) {}

  // The operands' layouts are constants of the instruction, so each pair has a loop of its own.
  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    const uint32_t steps = tile.k_steps();
    if (steps == 0) return;
    if constexpr (!Producer::kTakesTransposed) {
      multiply<false, false>(acc, steps);
    } else if (transposed_.a) {
      transposed_.b ? multiply<true, true>(acc, steps) : multiply<true, false>(acc, steps);
    } else {
      transposed_.b ? multiply<false, true>(acc, steps) : multiply<false, false>(acc, steps);
    }
  }

  __device__ void skip(const WorkTile& tile) {
#pragma unroll 1
    for (uint32_t step = 0; step < tile.k_steps(); ++step) stages_.pass_over();
  }

 private:
  static constexpr int kStepWgmmas = kSwizzleBytes / ptx::kWgmmaRowBytes;

  template <bool kA, bool kB>
  __device__ void multiply(Accumulators& acc, uint32_t steps) {
    constexpr ptx::Transposed kTransposed{.a = kA, .b = kB};
    order_.take_turn(stages_);
    uint32_t last_stage = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStepWgmmas; ++i) {
#pragma unroll
        for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
          const ptx::TileDescriptor a = stages_.a().moved(tile * ptx::kWgmmaRows * kSwizzleBytes);
          ptx::wgmma<Shape::kAccCols, Shape::kXType, Shape::kWType, kTransposed>(
              Shape::warp_tile(acc, tile), slice(a, i, kA), slice(stages_.b(), i, kB), true);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) stages_.release(last_stage);
      last_stage = stages_.stage();
      stages_.move_to_next();
    }
    order_.pass_turn(stages_, steps);
    ptx::wgmma_wait(acc);
    stages_.release(last_stage);
  }

  // The part of a tile that a step's i-th wgmma takes.
  __device__ static ptx::TileDescriptor slice(ptx::TileDescriptor tile, int i, bool is_transposed) {
    constexpr int kPanelBytes = Shape::kK * kSwizzleBytes;
    return is_transposed ? tile.in_panels(kPanelBytes).moved(i * kPanelBytes / kStepWgmmas)
                         : tile.moved(i * ptx::kWgmmaRowBytes);
  }

  ptx::Transposed transposed_;
  StageReader<Producer> stages_;
  Order order_;
};

}  // namespace mirgemm::sm90
