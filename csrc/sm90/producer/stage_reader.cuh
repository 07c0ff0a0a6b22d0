// The consumer's side of a producer's pipeline, which is all that a mainloop knows of the producer.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// The current stage is always full: a K step moves on to the next one, and waits for it, while its
// own wgmmas run.
template <typename Producer>
class StageReader {
  using Shape = typename Producer::Shape;
  static constexpr bool kIsPingPong = Shape::kTilesInFlight > 1;

 public:
  static constexpr int kStageBytes = sizeof(typename Producer::Stage);

  // Which of wgmma's operands are column-major.
  __device__ static ptx::Transposed transposed(const Params& params) {
    const bool x = params.producer.x_form.is_transposed;
    const bool w = params.producer.w_form.is_transposed;
    return {.a = Shape::kSwapAB ? w : x, .b = Shape::kSwapAB ? x : w};
  }

  // Their tiles in the first stage, for threads that read them themselves.
  __device__ static const uint8_t* first_a(Shared<Producer> shared) {
    return Shape::kSwapAB ? shared.buffers[0].w : shared.buffers[0].x[0];
  }
  __device__ static const uint8_t* first_b(Shared<Producer> shared) {
    return Shape::kSwapAB ? shared.buffers[0].x[0] : shared.buffers[0].w;
  }

  // It waits for the first stage, unless the mainloop has something to do first: to wait for its
  // turn in ping-pong, or to make x.
  __device__ StageReader(const Params& params, Shared<Producer> shared, uint32_t warp)
      : state_(shared.state),
        next_(shared.state.barriers),
        x_(ptx::TileDescriptor(own_x(shared, warp)).pinned()),
        w_(ptx::TileDescriptor(own_w(shared, warp), Producer::kWRowBytes).pinned()),
        first_empty_(barrier_to_signal(params, shared.state)) {
    if (!kIsPingPong && Producer::kStagesHoldX) move_to_next();
  }

  __device__ uint32_t stage() const { return stage_; }

  // wgmma's operands in the current stage. A starts at the warpgroup's own rows.
  __device__ ptx::TileDescriptor a() const { return a_in(stage()); }
  __device__ ptx::TileDescriptor b() const { return b_in(stage()); }
  __device__ ptx::TileDescriptor next_a() const { return a_in(next_.stage()); }
  __device__ ptx::TileDescriptor next_b() const { return b_in(next_.stage()); }

  // The part of a tile of x that a K step's i-th wgmma takes.
  __device__ static ptx::TileDescriptor x_slice(ptx::TileDescriptor x, int i) {
    const int bytes = i * ptx::kWgmmaRowBytes;
    return x.moved(bytes / kSwizzleBytes * Producer::kXPanelBytes + bytes % kSwizzleBytes);
  }

  __device__ auto row_scales() const { return Producer::row_scales(state_); }
  __device__ auto x_scales(uint32_t stage) const { return Producer::step_scales(state_, stage); }

  // With kSettles, nothing is left to work out after the wait.
  template <bool kSettles = false>
  __device__ void move_to_next() {
    const PipelineState awaited = next_;
    if constexpr (kSettles) {
      next_.advance();
      next_.settle();
    }
    awaited.consumer_wait();
    if (Producer::kReadersFence) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    stage_ = awaited.stage();
    if constexpr (!kSettles) next_.advance();
  }

  // Releases the current stage unread, and moves to the next.
  __device__ void pass_over() {
    __syncwarp();
    release(stage());
    move_to_next();
  }

  // Leaves out stages that the other warpgroup takes, from the next one on.
  __device__ void skip(uint32_t steps) { next_.advance(steps); }

  __device__ void release(uint32_t stage) const {
    if constexpr (Producer::kEveryLaneReleases) {
      cuda::ptx::mbarrier_arrive(next_.empty(stage));
    } else if (first_empty_ != 0) {
      ptx::mbarrier_arrive_at(first_empty_ + stage * sizeof(uint64_t));
    }
  }

  // The same in two halves, so that the first can come sooner.
  __device__ uint32_t release_ticket() const {
    return ptx::settled(Producer::kEveryLaneReleases ? stage()
                                                     : first_empty_ + stage() * sizeof(uint64_t));
  }

  __device__ void release_by(uint32_t ticket) const {
    if constexpr (Producer::kEveryLaneReleases) {
      release(ticket);
    } else if (first_empty_ != 0) {
      ptx::mbarrier_arrive_at(ticket);
    }
  }

 private:
  __device__ ptx::TileDescriptor a_in(uint32_t stage) const {
    return (Shape::kSwapAB ? w_ : x_).moved(kStageBytes, stage);
  }
  __device__ ptx::TileDescriptor b_in(uint32_t stage) const {
    return (Shape::kSwapAB ? x_ : w_).moved(kStageBytes, stage);
  }

  __device__ static uint32_t first_row_of_a(uint32_t warp) {
    return kIsPingPong ? 0 : warp / kWarpgroupWarps * ptx::kWgmmaRows;
  }

  __device__ static const uint8_t* own_w(Shared<Producer> shared, uint32_t warp) {
    return shared.buffers[0].w + (Shape::kSwapAB ? first_row_of_a(warp) * Producer::kWRowBytes : 0);
  }

  __device__ static const uint8_t* own_x(Shared<Producer> shared, uint32_t warp) {
    if constexpr (Producer::kStagesHoldX) {
      return shared.buffers[0].x[0] + (Shape::kSwapAB ? 0 : first_row_of_a(warp) * kSwizzleBytes);
    } else {
      return shared.buffers[0].w;  // never used
    }
  }

  // Both blocks of a pair write to a stage, so both must hear that it is free: lane i tells block
  // i, and the other lanes get 0. A block that is not in a pair tells only itself.
  __device__ static uint32_t barrier_to_signal(const Params& params,
                                               typename Producer::State& state) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t blocks = params.sharing_blocks;
    const uint32_t rank = blocks > 1 ? lane % 2 : cuda::ptx::get_sreg_cluster_ctarank();
    const uint32_t address = ptx::cluster_address(state.barriers.empty, rank);
    return ptx::pinned(lane < blocks ? address : 0);
  }

  const typename Producer::State& state_;
  // It is kept a stage ahead, so that a wait never has to work out its barrier first.
  PipelineState<Producer::kStages> next_;
  uint32_t stage_ = 0;
  ptx::TileDescriptor x_;  // in the first stage
  ptx::TileDescriptor w_;
  uint32_t first_empty_;
};

}  // namespace mirgemm::sm90
