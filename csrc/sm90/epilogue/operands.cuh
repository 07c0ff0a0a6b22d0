// What an epilogue needs besides the accumulators. The scale warps fetch it during the K loop, in
// whatever dtype and layout the caller has, and pass it on as plain floats. The pipeline has a
// stage for each tile in flight.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// The work tile that the block takes next, as far as an epilogue with a store warp cares.
struct Sequel {
  uint32_t k_steps;   // 0 if there is none
  bool hides_stores;  // it exists, and TMA can store this tile from the staging memory meanwhile
};

template <typename Shape>
struct alignas(kVectorBytes) EpilogueOperands {
  float x_scales[Shape::kM];
  float w_scales[Shape::kN];
  float bias[Shape::kN];
  OutputTile tile;  // so that the consumers need not work out where it lies
  Sequel sequel;
};

// For an epilogue that ends with the bias. fusion.cuh has the same interface.
struct NoFusion {
  static constexpr bool kExists = false;
  static constexpr int kStagedPanels = 0;

  __device__ static void prefetch(const Params&, const OutputTile&, uint32_t, uint32_t) {}
  __device__ static void run(const Params&, auto& /*warp tile*/, const OutputTile&,
                             auto /*panels*/) {}
};

// For a consumer, as it starts.
template <typename Shape>
__device__ inline void prefetch_output_maps(const Params& params) {
#pragma unroll
  for (int i = 0; i < (Shape::kTakesSiblings ? kMostWeights : 1); ++i) {
    if (i > 0 && i >= params.results) return;
    if (params.weights[i].y.has_map) ptx::prefetch_tensor_map(&params.maps.y[i]);
  }
}

template <typename Shape>
struct OperandPipeline {
  __device__ void init(uint32_t loader_threads, uint32_t other_readers) {
    barriers.init(loader_threads, Shape::kTileWarps * ptx::kWarpSize + other_readers);
  }

  EpilogueOperands<Shape> stages[Shape::kTilesInFlight];
  PipelineBarriers<Shape::kTilesInFlight> barriers;
};

template <typename Shape, typename Op, typename Fusion, bool kHasStoreWarp, int kThreads>
class EpilogueLoader {
 public:
  // Into L2, with the first weights, if the K loop is too short to hide the latency of memory.
  __device__ static void prefetch(const Params& params, const WorkTile& tile, uint32_t thread) {
    constexpr uint32_t kShortSteps = 8;
    constexpr uint32_t kSectorFloats = 8;
    if (!Op::kHasOperands || tile.k_steps() > kShortSteps || thread * kSectorFloats >= Shape::kN)
      return;
    const auto [weight, row] = Shape::source_of(params, tile, thread * kSectorFloats);
    weight.scales.epilogue.prefetch({.row = row, .col = 0});
    weight.bias.prefetch({.row = row, .col = 0});
    params.x_scales.epilogue.prefetch({.row = tile.row, .col = 0});
  }

  __device__ EpilogueLoader(const Params& params, OperandPipeline<Shape>& shared, uint32_t thread)
      : params_(params), shared_(shared), pipeline_(shared.barriers), thread_(thread) {}

  // Only a store warp needs the K steps of the block's next work tile.
  __device__ void load(const OutputTile& tile, uint32_t next_steps) {
    pipeline_.producer_acquire();
    EpilogueOperands<Shape>& operands = shared_.stages[pipeline_.stage()];
    if constexpr (Op::kHasOperands) {
      // All are fetched before any is decoded, so that their latencies overlap.
      const auto x = fetch<Shape::kM>(params_.x_scales.epilogue, tile.expert, tile.row);
#pragma unroll
      for (int first = 0; first < Shape::kN; first += kCols) {
        const auto [weight, row] = Shape::source_of(params_, tile, first);
        const auto w = fetch<kCols>(weight.scales.epilogue, tile.expert, row);
        const auto bias = fetch<kCols>(weight.bias, tile.expert, row);
        if (first == 0) write<Shape::kM>(operands.x_scales, params_.x_scales.epilogue, x);
        write<kCols>(operands.w_scales + first, weight.scales.epilogue, w);
        write<kCols>(operands.bias + first, weight.bias, bias);
      }
    }
    if (thread_ == 0) operands.tile = tile;
    if (kHasStoreWarp && thread_ == 0) {
      constexpr uint32_t kLeastSteps = 4;  // or stores set the pace, and must not be held back
      const bool fits = params_.epilogue.y_type != DType::f32 && params_.k_steps() >= kLeastSteps;
      const bool has_map = params_.weights[Shape::weight_of(tile)].y.has_map;
      operands.sequel = {.k_steps = next_steps, .hides_stores = next_steps > 0 && fits && has_map};
    }
    pipeline_.producer_commit();
    Fusion::prefetch(params_, tile, thread_, kThreads);
  }

 private:
  static constexpr int kCols = Shape::kOutCols;  // that come from one weight

  template <int kSize>
  __device__ auto fetch(const gpu::ScaleReader& reader, uint32_t expert, uint32_t first) const {
    return reader.fetch<ceil_div(kSize, kThreads)>(expert, first + thread_, 0, kThreads);
  }

  template <int kSize, int kPasses>
  __device__ void write(float* out, const gpu::ScaleReader& reader,
                        const gpu::RawScales<kPasses>& raw) const {
    float values[kPasses];
    reader.decode(raw, values);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (thread_ + i * kThreads < kSize) out[thread_ + i * kThreads] = values[i];
    }
  }

  const Params& params_;
  OperandPipeline<Shape>& shared_;
  PipelineState<Shape::kTilesInFlight> pipeline_;
  uint32_t thread_;
};

}  // namespace mirgemm::sm90
