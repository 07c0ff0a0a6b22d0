// The wgrad kernel's producer: one warp draws tiles, and fills a stage for each of their K steps.
//
// One lane has TMA bring the codes. All lanes bring the scales with cp.async, which takes any
// strides, and puts each where the consumers want it.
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
  // At a stage's `full` barrier: each lane's scales, and the lane that writes the Work.
  static constexpr int kArrivals = ptx::kWarpSize + 1;

  __device__ Producer(const Params& params, Storage& shared)
      : params_(params),
        shared_(shared),
        pipeline_(shared.barriers),
        rank_(cuda::ptx::get_sreg_cluster_ctarank()) {}

  __device__ void run() {
    ptx::wait_for_earlier_kernels();
    if (draws()) params_.tile_counter->open();
    ExpertSpan span;
    for (uint32_t index; (index = next_tile()) < params_.tiles.size();) {
      const TileIndex tile = params_.tiles[index];
      const StepInterval steps = params_.problem.steps_of(tile.batch, span);
      const Work work{.row = (tile.m * kWgradPair + rank_) * kWgradTileM,
                      .col = tile.n * kWgradTileN,
                      .expert = tile.batch,
                      .steps = static_cast<int>(steps.end - steps.begin)};
      if (work.steps == 0) announce(work);
#pragma unroll 1
      for (uint32_t step = steps.begin; step < steps.end; ++step) {
        load(work, step, /*with_scales=*/kHasStepScales || step + 1 == steps.end);
      }
    }
    ptx::let_next_kernel_start();
    announce({.steps = Work::kNoTile});
  }

 private:
  __device__ bool draws() const { return rank_ == 0 && ptx::lane_index() == 0; }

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

  __device__ void announce(const Work& work) {
    pipeline_.producer_acquire();
    if (ptx::elect_one()) {
      shared_.extras[pipeline_.stage()].work = work;
      cuda::ptx::mbarrier_arrive(pipeline_.full());
    }
    pipeline_.producer_commit();
  }

  __device__ void load(const Work& work, uint32_t step, bool with_scales) {
    namespace cp = cuda::ptx;
    auto& codes = shared_.codes[pipeline_.stage()];
    auto& extras = shared_.extras[pipeline_.stage()];
    pipeline_.producer_acquire();
    if (ptx::elect_one()) {
      extras.work = work;
      cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared,
                                    pipeline_.full(), sizeof codes);
      const uint32_t k = step * kStepRows;
      const uint32_t x_row = work.col + rank_ * (kWgradTileN / kWgradPair);
      ptx::load_box<ptx::LoadMode{.to_pair = true}>(codes.x[rank_], &params_.x, {k, x_row, 0},
                                                    pipeline_.full());
      ptx::load_box<ptx::LoadMode{}>(codes.grad, &params_.grad, {k, work.row, 0}, pipeline_.full());
    }
    if (with_scales) {
      const uint32_t lane = ptx::lane_index();
      const WgradProblem& problem = params_.problem;
      copy<kWgradTileM>(extras.grad_scales + lane, problem.grad, work.expert, work.row + lane,
                        step);
      copy<kWgradTileN>(extras.x_scales + place_of_scale(lane), problem.x, work.expert,
                        work.col + lane, step);
    }
    ptx::cp_async_arrive(pipeline_.full());
    pipeline_.advance();
  }

  // This lane's share of the scales of kRows rows.
  template <int kRows>
  __device__ static void copy(float* to, const WgradOperand& operand, uint32_t expert, uint32_t row,
                              uint32_t step) {
    const float* from = operand.scale_at(expert, row, step);
    const int rows_left = static_cast<int>(operand.codes.rows - row);
#pragma unroll
    for (int i = 0; i < kRows; i += ptx::kWarpSize) {
      if (i < rows_left) ptx::cp_async_word(to + i, from, true);
      from += ptx::kWarpSize * operand.row_stride;
    }
  }

  const Params& params_;
  Storage& shared_;
  PipelineState<kStages> pipeline_;
  uint32_t rank_;
  uint32_t taken_ = 0;  // tiles
};

}  // namespace mirgemm::sm90::wgrad_kernel
