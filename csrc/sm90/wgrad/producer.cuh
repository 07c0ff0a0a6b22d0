// The wgrad kernel's producer: four warps follow the tiles, and fill a stage for each K step.
//
// The first draws the tiles, and has TMA bring the codes. Each of the others brings 128 of the
// scales with cp.async, which takes any strides, and puts each where the consumers want it. One
// warp could not issue all of that within a step.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/load.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "sm90/wgrad/storage.cuh"

namespace mirgemm::sm90::wgrad_kernel {

template <bool kHasStepScales>
class Producer {
 public:
  // At a stage's `full` barrier: each lane of the scale warps, and the one that writes the Work.
  static constexpr int kArrivals = (kWarpgroupWarps - 1) * ptx::kWarpSize + 1;

  __device__ Producer(const Params& params, Storage& shared, uint32_t warp)
      : params_(params),
        shared_(shared),
        pipeline_(shared.barriers),
        warp_(warp),
        rank_(cuda::ptx::get_sreg_cluster_ctarank()) {}

  __device__ void run() {
    ptx::wait_for_earlier_kernels();
    if (draws()) params_.tile_counter->open();
    ExpertSpan span;
    ExpertSpan ahead;
    for (uint32_t index; (index = next_tile()) < params_.tiles.size();) {
      const TileIndex tile = params_.tiles[index];
      const StepInterval steps = params_.problem.steps_of(tile.batch, span);
      const Work work{.row = (tile.m * kWgradPair + rank_) * kWgradTileM,
                      .col = tile.n * kWgradTileN,
                      .expert = tile.batch,
                      .steps = static_cast<int>(steps.end - steps.begin)};
      if (!kHasStepScales && warp_ == kWarpgroupWarps - 1) {
        prefetch(index + gridDim.x / kWgradPair / 2, ahead);
        __syncwarp();
      }
      if (work.steps == 0) {
        announce(work);
      } else if (warp_ == 0) {
        load_codes(work, steps);
      } else {
        load_scales(work, steps);
      }
    }
    ptx::let_next_kernel_start();
    announce({.steps = Work::kNoTile});
  }

 private:
  static constexpr int kWarpScales = kWgradTileM;
  static_assert(kWgradTileM + kWgradTileN == (kWarpgroupWarps - 1) * kWarpScales);

  __device__ bool draws() const { return rank_ == 0 && threadIdx.x == 0; }

  // Experts differ in length, and another kernel may hold some SMs, so tiles come from a counter.
  __device__ uint32_t next_tile() {
    const uint32_t slot = taken_ % Storage::kQueuedTiles;
    if (draws()) {
      const uint32_t index = params_.tile_counter->increment();
      // Each pair ends by drawing one tile that does not exist.
      if (index + 1 == params_.tiles.size() + gridDim.x / kWgradPair) params_.tile_counter->close();
      for (uint32_t rank = 0; rank < kWgradPair; ++rank) {
        ptx::post_to_peer(rank, &shared_.drawn_tiles[slot], index, &shared_.tile_is_drawn[slot]);
      }
    }
    __syncwarp();
    ptx::mbarrier_wait_for_peers(&shared_.tile_is_drawn[slot],
                                 taken_++ / Storage::kQueuedTiles % 2);
    return ptx::uniform(shared_.drawn_tiles[slot]);
  }

  // Brings into L2 what a later tile would be the first to load. Among the results on their way to
  // memory, that takes longer than the stages cover, unless block scales slow the steps. More than
  // half a wave ahead, the results would push it out again.
  __device__ void prefetch(uint32_t index, ExpertSpan& span) const {
    if (index >= params_.tiles.size()) return;
    const TileIndex tile = params_.tiles[index];
    if (tile.m != 0 && tile.n != 0) return;
    const StepInterval steps = params_.problem.steps_of(tile.batch, span);
    if (!ptx::elect_one()) return;
    const uint32_t row = (tile.m * kWgradPair + rank_) * kWgradTileM;
    const uint32_t x_row = tile.n * kWgradTileN + rank_ * (kWgradTileN / kWgradPair);
#pragma unroll 1
    for (uint32_t step = steps.begin; step < min(steps.end, steps.begin + 2 * kStages); ++step) {
      if (tile.n == 0) ptx::prefetch_box(&params_.grad, {step * kStepRows, row, 0});
      if (tile.m == 0) ptx::prefetch_box(&params_.x, {step * kStepRows, x_row, 0});
    }
  }

  __device__ void announce(const Work& work) {
    pipeline_.producer_acquire();
    if (threadIdx.x == 0) shared_.extras[pipeline_.stage()].work = work;
    if (threadIdx.x == 0 || warp_ > 0) cuda::ptx::mbarrier_arrive(pipeline_.full());
    pipeline_.advance();
  }

  __device__ void load_codes(const Work& work, StepInterval steps) {
    namespace cp = cuda::ptx;
    const uint32_t x_row = work.col + rank_ * (kWgradTileN / kWgradPair);
#pragma unroll 1
    for (uint32_t step = steps.begin; step < steps.end; ++step, pipeline_.advance()) {
      auto& codes = shared_.codes[pipeline_.stage()];
      pipeline_.producer_acquire();
      if (!ptx::elect_one()) continue;
      shared_.extras[pipeline_.stage()].work = work;
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared,
                                    pipeline_.full(), sizeof codes);
      const uint32_t k = step * kStepRows;
      ptx::load_box<ptx::LoadMode{.to_pair = true}>(codes.x[rank_], &params_.x, {k, x_row, 0},
                                                    pipeline_.full());
      ptx::load_box<ptx::LoadMode{}>(codes.grad, &params_.grad, {k, work.row, 0}, pipeline_.full());
    }
  }

  // Scales that hold for all steps come with the last.
  __device__ void load_scales(const Work& work, StepInterval steps) {
    const bool takes_grad = warp_ == 1;
    const WgradOperand& operand = takes_grad ? params_.problem.grad : params_.problem.x;
    const uint32_t own = ptx::lane_index() + (takes_grad ? 0 : (warp_ - 2) * kWarpScales);
    const uint32_t row = (takes_grad ? work.row : work.col) + own;
    const int rows_left = static_cast<int>(operand.codes.rows - row);
    const int64_t stride = ptx::kWarpSize * operand.row_stride;
    const float* from = operand.scale_at(work.expert, row, steps.begin);
#pragma unroll 1
    for (int left = work.steps; left > 0; --left, pipeline_.advance()) {
      auto& extras = shared_.extras[pipeline_.stage()];
      float* to = takes_grad ? extras.grad_scales + own : extras.x_scales + place_of_scale(own);
      pipeline_.producer_acquire();
      if (kHasStepScales || left == 1) {
#pragma unroll
        for (int i = 0; i < kWarpScales / ptx::kWarpSize; ++i) {
          const int down = i * ptx::kWarpSize;
          if (down < rows_left) ptx::cp_async_word(to + down, from + i * stride, true);
        }
      }
      ptx::cp_async_arrive(pipeline_.full());
      if (kHasStepScales) from += operand.step_stride;
    }
  }

  const Params& params_;
  Storage& shared_;
  PipelineState<kStages> pipeline_;
  uint32_t warp_;
  uint32_t rank_;
  uint32_t taken_ = 0;  // tiles
};

}  // namespace mirgemm::sm90::wgrad_kernel
