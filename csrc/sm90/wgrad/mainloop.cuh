// The wgrad kernel's mainloop. A warpgroup multiplies each 64 rows of grad by its half of the
// tile's x in a pass of four wgmmas, and promotes the result while the other warpgroup multiplies.
//
// With block scales, each accumulator has a product of two scales of its own, so a promotion takes
// two instructions where a forward product's takes one, and sets the pace. A thread also needs a
// scale for each of its columns. So the warpgroups divide the tile's columns and not its rows: both
// passes then use the same scales, which stay in registers. Reading them takes longer than a pass's
// wgmmas can hide, so a step reads the next one's as soon as it is done with its own.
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
        grad_(ptx::TileDescriptor(shared.codes[0].grad).pinned()),
        x_(ptx::TileDescriptor(shared.codes[0].x).moved(kStepRows, first_col_of(warp)).pinned()),
        first_empty_(barrier_to_signal(shared)),
        first_scale_byte_(first_scale_byte(warp)) {}

  // Waits for the next tile, and returns its number of steps or Work::kNoTile.
  __device__ int await_tile() const {
    pipeline_.consumer_wait();
    return static_cast<int>(ptx::uniform(first_lanes_work().steps));
  }

  // For a tile's first step, which has nothing to add to. So both of its passes run at once, and
  // `meanwhile` can still read the second pass's accumulators. Without a step, they multiply
  // whatever the stage holds.
  __device__ __forceinline__ void start(Accumulators& acc, int steps, auto meanwhile) {
    static_assert(kPasses == 2 && !kHasStepScales);
    const uint32_t stage = pipeline_.stage();
    PassAccumulators partials;
    multiply(acc[0], stage, 0);
    multiply(partials, stage, 1);
    meanwhile();
    if (steps > 1) {
      pipeline_.advance();
      pipeline_.consumer_wait();
    }
    ptx::wgmma_wait(acc[0]);
    // ptxas would merge the registers of a mere copy, and then move them at every turn.
#pragma unroll
    for (int at = 0; at < kPassSize; ++at) acc[1][at] = ptx::once_done(partials[at]) + 0.0F;
    if (steps > 1) release(stage);
  }

  // For the steps that are left, which is -1 if start() found none. Returns the tile to the first
  // lane. Only now does it take registers.
  __device__ __forceinline__ Work finish(Accumulators& acc, int steps) {
    if (steps > 0) {
      Scales scales;
      if constexpr (kHasStepScales) read_col_scales(scales, col_scales_address());
#pragma unroll 1
      for (int left = steps; --left > 0;) step</*kIsLast=*/false>(acc, scales);
      step</*kIsLast=*/true>(acc, scales);
    }
    if constexpr (!kHasStepScales) steps < 0 ? clear(acc) : apply_scales(acc);
    const uint32_t stage = pipeline_.stage();
    const Work work = first_lanes_work();
    pipeline_.advance();
    release(stage);
    return work;
  }

 private:
  static constexpr int kPassSize = kWarpgroupCols / 2;  // of a thread's accumulators
  static constexpr int kGroups = kWarpgroupCols / kGroupCols;
  static constexpr int kGroupSize = kGroupCols / 2;  // of a thread's accumulators

  // Of a thread's accumulators in one pass.
  struct Scales {
    // ptxas lets other warps in between FFMAs, but a run of FMULs would hold up their wgmmas.
    __device__ float promoted(float acc, float partial, int at) const {
      return fmaf(fmaf(partial, of_col(at), 0.0F), of_row(at), acc);
    }

    __device__ float applied(float value, int at) const { return value * of_col(at) * of_row(at); }

    __device__ float of_row(int at) const { return at / 2 % 2 == 0 ? rows.x : rows.y; }
    __device__ float of_col(int at) const {
      const float4& group = cols[at / kGroupSize];
      if (at % kGroupSize < 4) return at % 2 == 0 ? group.y : group.x;
      return at % 2 == 0 ? group.w : group.z;
    }

    float2 rows;
    float4 cols[kGroups];
  };

  // Only the lane that releases a stage in this block reads it, as a tile with no steps has nothing
  // else that would order the other lanes' reads before the producer's next write.
  __device__ Work first_lanes_work() const {
    return ptx::lane_index() == 0 ? shared_.extras[pipeline_.stage()].work : Work{};
  }

  __device__ void read_row_scales(Scales& scales, uint32_t stage, int pass) const {
    const float* own =
        shared_.extras[stage].grad_scales + first_row_of(warp_, pass) + ptx::lane_index() / 4;
    scales.rows = {own[0], own[kAtomRows]};
  }

  // Of the thread's first vector among a stage's scales of x.
  __device__ static uint32_t first_scale_byte(uint32_t warp) {
    const uint32_t byte = first_col_of(warp) * kFloatBytes + ptx::lane_index() % 4 * kVectorBytes;
    return kHasStepScales ? ptx::pinned(byte) : byte;
  }

  __device__ uint32_t col_scales_address() const {
    return __cvta_generic_to_shared(shared_.extras[pipeline_.stage()].x_scales) + first_scale_byte_;
  }

  __device__ static void read_col_scales(Scales& scales, uint32_t address) {
    const auto* own = static_cast<const float4*>(__cvta_shared_to_generic(address));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) scales.cols[group] = own[group * 4];
  }

  // The last step keeps its stage. Any other waits for the next one while its own wgmmas run.
  template <bool kIsLast>
  __device__ __forceinline__ void step(Accumulators& acc, Scales& scales) {
    const uint32_t stage = pipeline_.stage();
    uint32_t next_scales = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool moves_on = !kIsLast && pass == kPasses - 1;
      PassAccumulators partials;
      multiply(partials, stage, pass);
      if constexpr (kHasStepScales) read_row_scales(scales, stage, pass);
      if (moves_on) {
        pipeline_.advance();
        if constexpr (kHasStepScales) next_scales = ptx::settled(col_scales_address());
        pipeline_.consumer_wait();
      }
      ptx::wgmma_wait(partials);
      if (moves_on) release(stage);
#pragma unroll
      for (int at = 0; at < kPassSize; ++at) {
        float& sum = acc[pass][at];
        sum = kHasStepScales ? scales.promoted(sum, partials[at], at) : sum + partials[at];
      }
    }
    if constexpr (kHasStepScales && !kIsLast) read_col_scales(scales, next_scales);
  }

  __device__ void multiply(PassAccumulators& partials, uint32_t stage, int pass) const {
    constexpr int kStageBytes = sizeof(Storage::Codes);
    const ptx::TileDescriptor a =
        grad_.moved(kStageBytes, stage).moved(pass * ptx::kWgmmaRows * kStepRows);
    const ptx::TileDescriptor b = x_.moved(kStageBytes, stage);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kStepRows; k += ptx::kWgmmaRowBytes) {
      ptx::wgmma<kWarpgroupCols, DType::e4m3, DType::e4m3>(partials, a.moved(k), b.moved(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ void clear(Accumulators& acc) const {
    ptx::end_basic_block(warp_ + 1);  // or every tile would step through these
#pragma unroll
    for (int at = 0; at < kPassSize; ++at) acc[0][at] = acc[1][at] = 0;
  }

  __device__ void apply_scales(Accumulators& acc) const {
    const uint32_t stage = pipeline_.stage();
    Scales scales;
    read_col_scales(scales, col_scales_address());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      read_row_scales(scales, stage, pass);
#pragma unroll
      for (int at = 0; at < kPassSize; ++at) {
        acc[pass][at] = scales.applied(acc[pass][at], at);
      }
    }
  }

  // The first lane tells this block, the second tells its peer, and the others get 0.
  __device__ static uint32_t barrier_to_signal(Storage& shared) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t rank = (cuda::ptx::get_sreg_cluster_ctarank() + lane) % kWgradPair;
    const uint32_t address = ptx::cluster_address(shared.barriers.empty, rank);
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
  uint32_t first_scale_byte_;
};

}  // namespace mirgemm::sm90::wgrad_kernel
