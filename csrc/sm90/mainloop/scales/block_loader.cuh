// How the scale warps fill a tile of block scales, from whatever dtype and layout the caller has.
// Scales are fetched in batches before any is decoded, so that their latencies overlap.
//
// The scale warps share issue slots with the consumers. So the general path, for scales of x that
// no cheaper way can fetch, costs several percent.
#pragma once

#include "ptx/load.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/tma.cuh"
#include "sm90/mainloop/scales/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Scales, int kThreads>
class BlockScaleLoader {
  using Shape = typename Scales::Shape;

 public:
  // The blocks share out the scales of all tiles of w, and bring them into L2. Later, each fetch
  // from memory would wait for microseconds behind the weights that are on their way.
  __device__ static void prefetch(const Params& params, const WorkTile& tile, uint32_t thread) {
    const uint32_t line = thread * gridDim.x + blockIdx.x;
#pragma unroll
    for (const Lines& lines : params.w_scale_lines) {
      if (line < lines.count) ptx::prefetch_to_l2(lines.first + line * kLineBytes);
    }
    // These two bring the parameters that lead to the first scales into the constant cache, where a
    // miss would take as long as a load.
    if (thread == 0) params.weights[0].scales.loop.prefetch({tile.col, tile.k_begin * Shape::kK});
    if (Scales::kXScales > 0 && thread == kThreads - 1) {
      params.x_scales.loop.prefetch({tile.row, tile.k_begin * Shape::kK});
      if (params.mainloop.x_has_map) ptx::prefetch_tensor_map(&params.maps.x_scales);
    }
  }

  __device__ BlockScaleLoader(const Params& params, typename Scales::State& state, uint32_t thread)
      : params_(params), state_(state), pipeline_(state.barriers), thread_(thread) {}

  __device__ void load(const WorkTile& tile) {
#pragma unroll 1
    for (uint32_t step = 0; step < tile.k_steps(); step += kScaleTileSteps) {
      pipeline_.producer_acquire();
      load_scale_tile(tile, tile.k_begin + step);
      pipeline_.producer_commit();
    }
  }

 private:
  // Neighbouring threads take neighbouring K steps, and then neighbouring rows or segments.
  static constexpr int kRowsAtOnce = kThreads / kScaleTileSteps;
  static_assert(Scales::kSegments <= kRowsAtOnce);

  __device__ void load_scale_tile(const OutputTile& tile, uint32_t first_step) const {
    const uint32_t stage = pipeline_.stage();
    const uint32_t step = thread_ % kScaleTileSteps;
    const uint32_t segment = thread_ / kScaleTileSteps;
    const uint32_t k = min(first_step + step, params_.k_steps() - 1) * Shape::kK;
    const auto [weight, w_row] = Shape::source_of(params_, tile, segment * Scales::kSegmentRows);

    gpu::RawScales<1> w_scale;
    if (segment < Scales::kSegments) w_scale = weight.scales.loop.fetch(tile.expert, w_row, k);
    if (Scales::kOffsets > 1 && thread_ == 0) {
      state_.offsets[stage] =
          tile.col % Scales::kSegmentRows * Scales::kOffsets / Scales::kSegmentRows;
    }
    if constexpr (Scales::kXScales > 0) {
      float* x_scales = state_.x + stage * Scales::kXScales;
      // A TMA box must start on a vector boundary, which a stream-K part may not.
      const bool is_aligned =
          first_step % 4 == 0 || params_.mainloop.x_order == ScaleOrder::step_major;
      if (!Shape::kSwapAB && params_.mainloop.x_has_map && is_aligned) {
        if (thread_ == kThreads - 1) copy_x_scales(tile.row, first_step, x_scales);
      } else if (Shape::kM >= 64 && params_.mainloop.x_is_plain) {
        copy_each_x_scale(tile.row, first_step, x_scales);
      } else {
        gather_x_scales(tile.row, k, x_scales);
      }
    }
    if (segment < Scales::kSegments) {
      state_.w[stage * kScaleTileSteps + step][segment] = weight.scales.loop.decode(w_scale);
    }
  }

  // Every instruction here takes an issue slot from the consumers. So TMA brings the scales of x,
  // which are the bulk of a scale tile, wherever their layout allows.
  __device__ void copy_x_scales(uint32_t row, uint32_t first_step, float* x_scales) const {
    namespace cp = cuda::ptx;
    const bool by_rows = params_.mainloop.x_order == ScaleOrder::row_major;
    const ptx::Corner corner(by_rows ? first_step : row, by_rows ? row : first_step, 0);
    ptx::mbarrier_expect_bytes(pipeline_.full(), Scales::kXScales * sizeof(float));
    cp::cp_async_bulk_tensor(cp::space_cluster, cp::space_global, x_scales, &params_.maps.x_scales,
                             corner.coordinates, pipeline_.full());
  }

  // The next cheapest way, for float32 scales that TMA cannot fetch: a cp.async for each, with
  // neighbouring threads on neighbours in memory. Scales beyond x are left out.
  __device__ void copy_each_x_scale(uint32_t first_row, uint32_t first_step,
                                    float* x_scales) const {
    const gpu::ScaleReader& scales = params_.x_scales.loop;
    const uint32_t rows = min(params_.m - min(first_row, params_.m), Shape::kM);
    const uint32_t steps = params_.k_steps() - first_step;
    if (params_.mainloop.x_order == ScaleOrder::step_major) {
      // A warp takes whole steps, within which its addresses differ only by constants.
      const uint32_t lane = thread_ % ptx::kWarpSize;
#pragma unroll 1
      for (uint32_t step = thread_ / ptx::kWarpSize; step < min(steps, kScaleTileSteps);
           step += kThreads / ptx::kWarpSize) {
        const uint8_t* source = scales.address_of(first_row + lane, first_step + step);
        float* const own = x_scales + step * Shape::kM + lane;
#pragma unroll
        for (int down = 0; down < Shape::kM; down += ptx::kWarpSize) {
          if (lane + down < rows)
            ptx::cp_async_word(own + down, source + down * sizeof(float), true);
        }
      }
    } else if (const uint32_t step = thread_ % kScaleTileSteps; step < steps) {
      const uint32_t top = thread_ / kScaleTileSteps;
      const uint8_t* source = scales.address_of(first_row + top, first_step + step);
      float* const own = x_scales + place(top, step);
      const int rows_left = rows - top;
#pragma unroll
      for (int down = 0; down < Shape::kM; down += kRowsAtOnce) {
        if (down < rows_left) ptx::cp_async_word(own + place(down, 0), source, true);
        source += kRowsAtOnce * scales.row_bytes();
      }
    }
    // The scale tile has to wait as long for the scales of w anyway.
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  // In a scale tile, of scales that are not step-major in memory.
  __device__ static uint32_t place(uint32_t row, uint32_t step) {
    return Shape::kSwapAB ? step * Shape::kM + row : row * kScaleTileSteps + step;
  }

  __device__ void gather_x_scales(uint32_t first_row, uint32_t k, float* x_scales) const {
    constexpr int kPasses = ceil_div(Shape::kM, kRowsAtOnce);
    constexpr int kBatch = kPasses < 6 ? kPasses : 6;  // as many loads in flight as registers allow
    const gpu::ScaleReader& scales = params_.x_scales.loop;
    const uint32_t step = thread_ % kScaleTileSteps;
#pragma unroll 1
    for (uint32_t top = thread_ / kScaleTileSteps; top < Shape::kM; top += kBatch * kRowsAtOnce) {
      float values[kBatch];
      scales.decode(scales.fetch<kBatch>(/*expert=*/0, first_row + top, k, kRowsAtOnce), values);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = top + i * kRowsAtOnce;
        if (row < Shape::kM) x_scales[place(row, step)] = values[i];
      }
    }
  }

  const Params& params_;
  typename Scales::State& state_;
  PipelineState<kScaleStages> pipeline_;
  uint32_t thread_;
};

}  // namespace mirgemm::sm90
