// The wgrad kernel's mainloop. A warpgroup multiplies its 64 rows of grad by each half of the
// tile's x in a pass of four wgmmas, and promotes the result while the other warpgroup multiplies.
//
// With block scales, each accumulator has a product of two scales of its own, so a promotion takes
// two instructions where a forward product's takes one, and sets the pace. As many of those
// products as the registers have room for are made while the warpgroup waits for its own wgmmas.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/wgrad/storage.cuh"

namespace mirgemm::sm90::wgrad_kernel {

template <bool kHasStepScales>
class Mainloop {
 public:
  // At a stage's `empty` barrier. Both blocks of the pair write to a stage, so both must hear.
  static constexpr int kArrivals = kWgradPair * kConsumerWarps;

  __device__ Mainloop(Storage& shared, uint32_t warp)
      : shared_(shared),
        pipeline_(shared.barriers),
        warp_(warp),
        grad_(ptx::TileDescriptor(shared.codes[0].grad)
                  .moved(ptx::kWgmmaRows * kStepRows, warp / kWarpgroupWarps)
                  .pinned()),
        x_(ptx::TileDescriptor(shared.codes[0].x).pinned()),
        first_empty_(barrier_to_signal(shared)) {}

  // Waits for the next tile, and returns its number of steps or Work::kNoTile.
  __device__ int await_tile() const {
    pipeline_.consumer_wait();
    return static_cast<int>(ptx::uniform(shared_.extras[pipeline_.stage()].work.steps));
  }

  // Returns the tile, which only now takes registers.
  __device__ __forceinline__ Work run(Accumulators& acc, int steps) {
    if (steps > 0) {
#pragma unroll 1
      while (--steps > 0) step</*kIsLast=*/false>(acc);
      step</*kIsLast=*/true>(acc);
      if constexpr (!kHasStepScales) apply_scales(acc);
    }
    const uint32_t stage = pipeline_.stage();
    const Work work = shared_.extras[stage].work;
    pipeline_.advance();
    release(stage);
    return work;
  }

 private:
  static constexpr int kPasses = 2;
  static constexpr int kPassCols = kWgradTileN / kPasses;
  static constexpr int kPassGroups = kPassCols / kGroupCols;
  static constexpr int kGroupSize = kGroupCols / 2;  // of a thread's accumulators
  static constexpr int kEarlyGroups = 3;             // whose scales are multiplied ahead

  using Partials = float[kPassCols / 2];

  // Of a thread's accumulators in one group of columns.
  struct GroupScales {
    __device__ float of_row(int i) const { return i / 2 % 2 == 0 ? rows.x : rows.y; }
    __device__ float of_col(int i) const {
      return i < 4 ? (i % 2 == 0 ? cols.x : cols.y) : (i % 2 == 0 ? cols.z : cols.w);
    }

    float2 rows;
    float4 cols;
  };

  __device__ float2 row_scales(uint32_t stage) const {
    const float* own =
        shared_.extras[stage].grad_scales + warp_ * kWarpRows + ptx::lane_index() / 4;
    return {own[0], own[kAtomRows]};
  }

  __device__ float4 col_scales(uint32_t stage, int group) const {
    const float* first = shared_.extras[stage].x_scales + group * kGroupCols;
    return reinterpret_cast<const float4*>(first)[ptx::lane_index() % 4];
  }

  // The last step keeps its stage. Any other waits for the next one while its own wgmmas run.
  template <bool kIsLast>
  __device__ __forceinline__ void step(Accumulators& acc) {
    const uint32_t stage = pipeline_.stage();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool moves_on = !kIsLast && pass == kPasses - 1;
      Partials partials;
      multiply(partials, stage, pass);
      const auto wait = [&] {
        if (moves_on) {
          pipeline_.advance();
          pipeline_.consumer_wait();
        } else if constexpr (kHasStepScales) {
          ptx::end_basic_block(warp_ + 1);  // or ptxas would fetch the scales after the wait
        }
        ptx::wgmma_wait(partials);
      };
      float* own = acc + pass * kPassCols / 2;
      if constexpr (kHasStepScales) {
        promote_scaled(own, partials, stage, pass * kPassGroups, wait);
        if (moves_on) release(stage);
      } else {
        wait();
        if (moves_on) release(stage);
#pragma unroll
        for (int i = 0; i < kPassCols / 2; ++i) own[i] += partials[i];
      }
    }
  }

  __device__ void multiply(Partials& partials, uint32_t stage, int pass) const {
    constexpr int kStageBytes = sizeof(Storage::Codes);
    const ptx::TileDescriptor a = grad_.moved(kStageBytes, stage);
    const ptx::TileDescriptor b = x_.moved(kStageBytes, stage).moved(pass * kPassCols * kStepRows);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kStepRows; k += ptx::kWgmmaRowBytes) {
      ptx::wgmma<kPassCols, DType::e4m3, DType::e4m3>(partials, a.moved(k), b.moved(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void promote_scaled(float* acc, Partials& partials, uint32_t stage,
                                                 int first_group, auto wait) const {
    const float2 rows = row_scales(stage);
    float products[kEarlyGroups * kGroupSize];
#pragma unroll
    for (int group = 0; group < kEarlyGroups; ++group) {
      const GroupScales scales{rows, col_scales(stage, first_group + group)};
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        float& product = products[group * kGroupSize + i];
        product = scales.of_row(i) * scales.of_col(i);
        ptx::once_done(product);
      }
    }
    wait();
#pragma unroll
    for (int at = 0; at < kEarlyGroups * kGroupSize; ++at) acc[at] += partials[at] * products[at];
#pragma unroll
    for (int group = kEarlyGroups; group < kPassGroups; ++group) {
      const GroupScales scales{rows, col_scales(stage, first_group + group)};
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        const int at = group * kGroupSize + i;
        acc[at] += partials[at] * scales.of_col(i) * scales.of_row(i);
      }
    }
  }

  __device__ void apply_scales(Accumulators& acc) const {
    const float2 rows = row_scales(pipeline_.stage());
#pragma unroll
    for (int group = 0; group < kPasses * kPassGroups; ++group) {
      const GroupScales scales{rows, col_scales(pipeline_.stage(), group)};
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        float& value = acc[group * kGroupSize + i];
        value = value * scales.of_col(i) * scales.of_row(i);
      }
    }
  }

  // Lane i tells block i, and the other lanes get 0.
  __device__ static uint32_t barrier_to_signal(Storage& shared) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t address = ptx::cluster_address(shared.barriers.empty, lane % kWgradPair);
    return ptx::pinned(lane < kWgradPair ? address : 0);
  }

  __device__ void release(uint32_t stage) const {
    __syncwarp();
    if (first_empty_ != 0) ptx::mbarrier_arrive_at(first_empty_ + stage * sizeof(uint64_t));
  }

  Storage& shared_;
  PipelineState<kStages> pipeline_;
  uint32_t warp_;
  ptx::TileDescriptor grad_;  // in the first stage
  ptx::TileDescriptor x_;
  uint32_t first_empty_;
};

}  // namespace mirgemm::sm90::wgrad_kernel
