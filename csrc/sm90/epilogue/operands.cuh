// What an epilogue needs besides the accumulators. The scale warps fetch it during the K loop, in
// whatever dtype and layout the caller has, and pass it on as plain floats. The pipeline has a
// stage for each tile in flight.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Shape>
struct alignas(kVectorBytes) EpilogueOperands {
  float x_scales[Shape::kM];
  float w_scales[Shape::kN];
  float bias[Shape::kN];
  OutputTile tile;  // so that the consumers need not work out where it lies
};

template <typename Shape>
struct OperandPipeline {
  __device__ void init(uint32_t loader_threads) {
    barriers.init(loader_threads, Shape::kTileWarps * ptx::kWarpSize);
  }

  EpilogueOperands<Shape> stages[Shape::kTilesInFlight];
  PipelineBarriers<Shape::kTilesInFlight> barriers;
};

template <typename Shape, typename Op, int kThreads>
class EpilogueLoader {
 public:
  // Into L2, with the first weights, if the K loop is too short to hide the latency of memory.
  __device__ static void prefetch(const Params& params, const WorkTile& tile, uint32_t thread) {
    constexpr uint32_t kShortSteps = 8;
    constexpr uint32_t kSectorFloats = 8;
    if (!Op::kHasOperands || tile.k_steps() > kShortSteps || thread * kSectorFloats >= Shape::kN)
      return;
    const gpu::Place place{.row = tile.col + thread * kSectorFloats, .col = 0};
    params.scales.w_epilogue.prefetch(place);
    params.scales.bias.prefetch(place);
    params.scales.x_epilogue.prefetch({.row = tile.row, .col = 0});
  }

  __device__ EpilogueLoader(const Params& params, OperandPipeline<Shape>& shared, uint32_t thread)
      : scales_(params.scales), shared_(shared), pipeline_(shared.barriers), thread_(thread) {}

  __device__ void load(const OutputTile& tile) {
    pipeline_.producer_acquire();
    EpilogueOperands<Shape>& operands = shared_.stages[pipeline_.stage()];
    if constexpr (Op::kHasOperands) {
      // All are fetched before any is decoded, so that their latencies overlap.
      const auto x = fetch<Shape::kM>(scales_.x_epilogue, tile.expert, tile.row);
      const auto w = fetch<Shape::kN>(scales_.w_epilogue, tile.expert, tile.col);
      const auto bias = fetch<Shape::kN>(scales_.bias, tile.expert, tile.col);
      write(operands.x_scales, scales_.x_epilogue, x);
      write(operands.w_scales, scales_.w_epilogue, w);
      write(operands.bias, scales_.bias, bias);
    }
    if (thread_ == 0) operands.tile = tile;
    pipeline_.producer_commit();
  }

 private:
  template <int kSize>
  __device__ auto fetch(const gpu::ScaleReader& reader, uint32_t expert, uint32_t first) const {
    return reader.fetch<ceil_div(kSize, kThreads)>(expert, first + thread_, 0, kThreads);
  }

  template <int kSize, int kPasses>
  __device__ void write(float (&out)[kSize], const gpu::ScaleReader& reader,
                        const gpu::RawScales<kPasses>& raw) const {
    float values[kPasses];
    reader.decode(raw, values);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (thread_ + i * kThreads < kSize) out[thread_ + i * kThreads] = values[i];
    }
  }

  const gpu::Scales& scales_;
  OperandPipeline<Shape>& shared_;
  PipelineState<Shape::kTilesInFlight> pipeline_;
  uint32_t thread_;
};

}  // namespace mirgemm::sm90
