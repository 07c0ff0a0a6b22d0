// The mainloop for act_quant where K is short, with w as wgmma's operand A. While the first weights
// are on their way, the consumers quantize the tile's whole rows of x into shared memory. Those
// stay there for as long as the block's tiles have the same rows, which the grid is chosen for.
//
// Blocks that share rows each quantize them. That pays for a small product, where a pass of its own
// would take as long as the product does. The bits are the same either way.
#pragma once

#include "ptx/grid_dependency.cuh"
#include "sm90/mainloop/promoting_swap_ab.cuh"
#include "sm90/mainloop/resident_rows.cuh"

namespace mirgemm::sm90 {

template <typename Producer, typename Scales, MainloopLayout kLayout>
class QuantizingMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;

  // A kernel that scales in its K loop is for act_quant="group" alone.
  static constexpr bool kHasGroups = Scales::kExist;
  using Rows = ResidentRows<Shape, kLayout, kHasGroups>;

 public:
  static constexpr bool kIsBankSensitive = true;

  struct State {
    Rows x;  // first, for its swizzle's alignment
    typename Scales::State scales;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    Scales::init(state.scales, loader_threads);
  }

  __device__ QuantizingMainloop(const Params& params, Shared<Producer> stages, State& state,
                                uint32_t warp)
      : params_(params),
        x_(state.x),
        stages_(params, stages, warp),
        scales_(state.scales, warp),
        warp_(warp) {}

  __device__ __forceinline__ void run(typename Shape::Accumulators& acc, const WorkTile& tile) {
    if (tile.row != first_row_) take_rows(tile.row);
    const uint32_t steps = tile.k_steps();
    const ptx::TileDescriptor x = ptx::TileDescriptor(x_.codes[0]).pinned();
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      multiply_and_promote<1>(acc, stages_, x.moved(sizeof x_.codes[0], step),
                              [&] { return scales_.read(step, steps, &x_.scales[step][0]); });
    }
  }

  __device__ auto row_scales() const {
    if constexpr (kHasGroups) {
      return NotComputed{};
    } else {
      return static_cast<const float*>(x_.scales[0]);
    }
  }

 private:
  static constexpr uint32_t kNoRow = UINT32_MAX;

  __device__ __forceinline__ void take_rows(uint32_t first_row) {
    const bool is_first = first_row_ == kNoRow;
    // Another warp may still be reading the last rows, or their scales.
    is_first ? ptx::wait_for_earlier_kernels() : ptx::sync_consumers<Shape::kConsumerThreads>();
    x_.fill(params_, first_row, warp_);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    ptx::sync_consumers<Shape::kConsumerThreads>();
    if (is_first) stages_.move_to_next();
    first_row_ = first_row;
  }

  const Params& params_;
  Rows& x_;
  StageReader<Producer> stages_;
  typename Scales::StepReader scales_;
  uint32_t warp_;
  uint32_t first_row_ = kNoRow;  // of those in shared memory
};

}  // namespace mirgemm::sm90
