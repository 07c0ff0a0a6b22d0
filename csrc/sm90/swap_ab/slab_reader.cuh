// A consumer thread's view of the slab ring, where rows of x are wgmma's columns.
#pragma once

#include "sm90/fine/cell_reader.cuh"

namespace mirgemm::sm90::swap_ab {

// One K step's scale of the warp's rows of w, times that of each of the thread's rows of x if that
// is FP8.
template <typename C>
struct CoarseFactors {
  static constexpr int kCount = is_fp8(C::kXType) ? C::kAccumulators / 2 : 1;

  __device__ void promote(float& sum, float partial, int /*chunk*/, int i) const {
    sum += C::kScalesInLoop ? partial * values[(i / 4 * 2 + i % 2) % kCount] : partial;
  }

  __device__ float2 of_weights(int /*chunk*/) const { return {values[0], values[0]}; }

  float values[kCount]{};
};

template <typename C>
struct FineFactors {
  __device__ void promote(float& sum, float partial, int chunk, int i) const {
    chunks[chunk].promote(sum, partial, i);
  }

  __device__ float2 of_weights(int chunk) const {
    return {chunks[chunk].of_row[0][0], chunks[chunk].of_row[0][1]};
  }

  fine::Factors<C, C::kTileM> chunks[C::kChunks]{};
};

template <typename C>
using Factors = std::conditional_t<C::kIsFine, FineFactors<C>, CoarseFactors<C>>;

template <typename C>
class FineReader {
 public:
  // For tiles of `steps` steps.
  __device__ FineReader(const Params& params, SharedMemory<C>& shared, uint32_t warp,
                        uint32_t steps)
      : cells_(params, shared, warp), steps_(steps) {}

  // For each step in turn.
  __device__ Factors<C> read(uint32_t step, uint32_t /*stage_slot*/ = 0) {
    step % C::kScaleTileSteps == 0 ? cells_.open() : cells_.advance();
    Factors<C> factors;
#pragma unroll
    for (int i = 0; i < C::kChunks; ++i) factors.chunks[i] = cells_.template read<C::kTileM>(i);
    if (step % C::kScaleTileSteps == C::kScaleTileSteps - 1 || step + 1 == steps_) cells_.close();
    return factors;
  }

 private:
  fine::CellReader<C> cells_;
  uint32_t steps_;
};

template <typename C>
class SlabReader {
 public:
  // For tiles of `steps` steps.
  __device__ SlabReader(const Params& /*params*/, SharedMemory<C>& shared, uint32_t warp,
                        uint32_t steps)
      : shared_(shared),
        ring_(shared.slab_ring),
        segment_(warp / (C::kSegmentRows / C::kWarpRows)),
        steps_(steps) {}

  // For each step in turn. A quantizer's scales of x lie with the step's stage, in `stage_slot`.
  __device__ Factors<C> read(uint32_t step, uint32_t stage_slot = 0) {
    Factors<C> factors;
    if constexpr (C::kScalesInLoop) {
      if (step % kScaleTileSteps == 0) ring_.consumer_wait();
      const uint32_t line = ring_.slot() * kScaleTileSteps + step % kScaleTileSteps;
      const float w = shared_.slabs.w[line][segment_];
      factors.values[0] = w;
      if constexpr (is_fp8(C::kXType)) {
        const auto* pairs = reinterpret_cast<const float2*>(x_scales(line, stage_slot));
#pragma unroll
        for (int i = 0; i < Factors<C>::kCount; i += 2) {
          const float2 x = pairs[i * 2 + ptx::lane_index() % 4];
          factors.values[i] = x.x * w;
          factors.values[i + 1] = x.y * w;
        }
      }
      if (step % kScaleTileSteps == kScaleTileSteps - 1 || step + 1 == steps_)
        ring_.consumer_release();
    }
    return factors;
  }

 private:
  __device__ const float* x_scales(uint32_t line, uint32_t stage_slot) const {
    if constexpr (C::kQuantizes) {
      return shared_.quantizer.loop_scales[stage_slot];
    } else {
      return shared_.slabs.x + line * C::kTileM;
    }
  }

  SharedMemory<C>& shared_;
  PipelineState<kScaleStages> ring_;
  uint32_t segment_;
  uint32_t steps_;
};

}  // namespace mirgemm::sm90::swap_ab
