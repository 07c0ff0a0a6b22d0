// How the scale warps fill a tile of block scales, from whatever dtype and layout the caller has.
// Scales are fetched in batches before any is decoded, so that their latencies overlap.
//
// The scale warps share issue slots with the consumers, which have few to spare: a hundred more
// instructions for each scale tile cost 2%.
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

  // The usual scales have a loop of their own. A call's first step waits for this code, and each
  // jump over the other cases would miss the instruction cache.
  __device__ void load(const WorkTile& tile) {
    if (params_.mainloop.w_is_plain && (Scales::kXScales == 0 || tma_takes_x(tile))) [[likely]] {
      load_scale_tiles</*kAreUsual=*/true>(tile);
    } else {
      load_scale_tiles</*kAreUsual=*/false>(tile);
    }
  }

 private:
  // Neighbouring threads take neighbouring K steps, and then neighbouring rows or segments.
  static constexpr int kRowsAtOnce = kThreads / kScaleTileSteps;
  static_assert(Scales::kSegments <= kRowsAtOnce);

  // A box must start on a vector boundary, which a stream-K part may not.
  __device__ bool tma_takes_x(const WorkTile& tile) const {
    const ScaleParams& scales = params_.mainloop;
    return !Shape::kSwapAB && scales.x_has_map &&
           (tile.k_begin % 4 == 0 || scales.x_order == ScaleOrder::step_major);
  }

  template <bool kAreUsual>
  __device__ void load_scale_tiles(const WorkTile& tile) {
    const uint32_t step = thread_ % kScaleTileSteps;
    const uint32_t segment = thread_ / kScaleTileSteps;
    const auto [weight, w_row] = Shape::source_of(params_, tile, segment * Scales::kSegmentRows);
    const gpu::ScaleReader& w_scales = weight.scales.loop;
    gpu::ScaleWalk next_w;
    if (kAreUsual && segment < Scales::kSegments) {
      next_w = w_scales.walk(tile.expert, {w_row, (tile.k_begin + step) * Shape::kK});
    }

#pragma unroll 1
    for (uint32_t first = tile.k_begin; first < tile.k_end; first += kScaleTileSteps) {
      pipeline_.producer_acquire();
      const uint32_t stage = pipeline_.stage();
      const bool has_w = segment < Scales::kSegments && first + step < tile.k_end;
      gpu::RawScales<1> raw;
      if (has_w && kAreUsual) {
        raw = next_w.fetch();
        next_w.move_right(kScaleTileSteps);
      } else if (has_w) {
        raw = w_scales.fetch(tile.expert, w_row, (first + step) * Shape::kK);
      }
      if (Scales::kOffsets > 1 && thread_ == 0) {
        state_.offsets[stage] =
            tile.col % Scales::kSegmentRows * Scales::kOffsets / Scales::kSegmentRows;
      }
      if constexpr (Scales::kXScales > 0) {
        float* const x_scales = state_.x + stage * Scales::kXScales;
        if (kAreUsual || tma_takes_x(tile)) {
          if (thread_ == kThreads - 1) copy_x_scales(tile.row, first, x_scales);
        } else if (Shape::kM >= 64 && params_.mainloop.x_is_plain) {
          copy_each_x_scale(tile.row, first, x_scales);
        } else {
          gather_x_scales(tile.row, first, x_scales);
        }
      }
      if (has_w) {
        state_.w[stage * kScaleTileSteps + step].segments[segment] =
            kAreUsual ? __uint_as_float(raw.bits[0]) : w_scales.decode(raw);
      }
      pipeline_.producer_commit();
    }
  }

  // For the rarer paths. ptxas would keep all that they derive from it in registers, and spill.
  __device__ uint32_t thread_anew() const { return ptx::pinned(thread_); }

  // The scales of x are the bulk of a scale tile, so TMA brings them wherever their layout allows.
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
    const uint32_t thread = thread_anew();
    const uint32_t rows = min(params_.m - min(first_row, params_.m), Shape::kM);
    const uint32_t steps = params_.k_steps() - first_step;
    if (params_.mainloop.x_order == ScaleOrder::step_major) {
      // A warp takes whole steps, within which its addresses differ only by constants.
      constexpr int kWarps = kThreads / ptx::kWarpSize;
      const uint32_t warp = thread / ptx::kWarpSize;
      const uint32_t lane = thread % ptx::kWarpSize;
      gpu::ScaleWalk source = scales.walk(0, {first_row + lane, (first_step + warp) * Shape::kK});
      const uint32_t own =
          ptx::settled(__cvta_generic_to_shared(x_scales + warp * Shape::kM + lane));
#pragma unroll
      for (int step = 0; step < kScaleTileSteps; step += kWarps, source.move_right(kWarps)) {
        if (warp + step >= min(steps, kScaleTileSteps)) break;
#pragma unroll
        for (int down = 0; down < Shape::kM; down += ptx::kWarpSize) {
          if (lane + down < rows) copy(own, step * Shape::kM + down, source.floats() + down);
        }
      }
    } else if (const uint32_t step = thread % kScaleTileSteps; step < steps) {
      const uint32_t top = thread / kScaleTileSteps;
      gpu::ScaleWalk source = scales.walk(0, {first_row + top, (first_step + step) * Shape::kK});
      const uint32_t own = ptx::settled(__cvta_generic_to_shared(x_scales + place(top, step)));
      const int rows_left = rows - top;
#pragma unroll
      for (int down = 0; down < Shape::kM; down += kRowsAtOnce, source.move_down(kRowsAtOnce)) {
        if (down < rows_left) copy(own, place(down, 0), source.floats());
      }
    }
    // The scale tile has to wait as long for the scales of w anyway.
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  // To so many floats after an address in shared memory.
  __device__ static void copy(uint32_t address, int floats, const float* source) {
    ptx::cp_async_word(static_cast<float*>(__cvta_shared_to_generic(address)) + floats, source,
                       true);
  }

  // In a scale tile, of scales that are not step-major in memory.
  __device__ static uint32_t place(uint32_t row, uint32_t step) {
    return Shape::kSwapAB ? step * Shape::kM + row : row * kScaleTileSteps + step;
  }

  __device__ void gather_x_scales(uint32_t first_row, uint32_t first_step, float* x_scales) const {
    constexpr int kPasses = ceil_div(Shape::kM, kRowsAtOnce);
    constexpr int kBatch = kPasses < 6 ? kPasses : 6;  // as many loads in flight as registers allow
    const gpu::ScaleReader& scales = params_.x_scales.loop;
    const uint32_t thread = thread_anew();
    const uint32_t step = thread % kScaleTileSteps;
    const uint32_t k = min(first_step + step, params_.k_steps() - 1) * Shape::kK;
#pragma unroll 1
    for (uint32_t top = thread / kScaleTileSteps; top < Shape::kM; top += kBatch * kRowsAtOnce) {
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
