// With swap-AB the accumulators are the transpose of y. They are finished in fragments of 16 x 16.
#pragma once

#include "epilogue/store.cuh"
#include "sm90/epilogue/layout.h"
#include "sm90/epilogue/operands.cuh"

namespace mirgemm::sm90 {

// Where a fragment lies in its tile: in which run of 16 rows of x, and in which warp's rows of w.
struct FragmentPlace {
  uint32_t down;
  uint32_t warp;
};

// A thread's share of one, laid out as ptx::wgmma's accumulators.
template <typename Shape>
struct alignas(kVectorBytes) OutputFragment {
  static constexpr int kSize = 8;
  // In a warp's part of a tile. The last may have only its upper half.
  static constexpr int kDown = ceil_div(Shape::kM, kFragmentRows);

  // Registers cannot be indexed, so unless `down` is a constant, this selects among them all.
  __device__ static OutputFragment of(const typename Shape::Accumulators& acc, int down) {
    OutputFragment fragment;
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; ++i) {
      if (i < kSize || i / kSize == down) fragment.values[i % kSize] = acc[i];
    }
    return fragment;
  }

  // Where value i lies within the fragment, as a part of y.
  __device__ static uint32_t row_of(int i) { return i / 4 * 8 + ptx::lane_index() % 4 * 2 + i % 2; }
  __device__ static uint32_t col_of(int i) {
    // TransposedWeightReader gives a thread neighbouring rows of w.
    if constexpr (Shape::kWIsTransposed) return ptx::lane_index() / 4 * 2 + i / 2 % 2;
    return i / 2 % 2 * 8 + ptx::lane_index() / 4;
  }

  template <typename Op>
  __device__ OutputFragment finished(FragmentPlace place, const EpilogueOperands<Shape>& operands,
                                     const float* x_scales) const {
    OutputFragment result = *this;
    if constexpr (Op::kHasOperands) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint32_t col = place.warp * kWarpRows + col_of(i);
        float& value = result.values[i];
        if constexpr (is_fp8(Shape::kXType)) {
          const float x_scale = x_scales[place.down * kFragmentRows + row_of(i)];
          value = Op::apply(value, operands.w_scales[col], x_scale, operands.bias[col]);
        } else {
          value = Op::apply(value, operands.w_scales[col], operands.bias[col]);
        }
      }
    }
    return result;
  }

  // Writes it to y, whatever its type and alignment. 16-bit values first pass through an atom of
  // shared memory, which leaves each lane with 8 neighbours in a row.
  __device__ void store(const Params& params, FragmentPlace place, const OutputTile& tile,
                        void* atom) const {
    const Result y = Shape::result_of(params, tile);
    const DType dtype = params.epilogue.y_type;
    const OutputTile corner{.row = tile.row + place.down * kFragmentRows,
                            .col = tile.col + place.warp * kWarpRows,
                            .batch = tile.batch,
                            .row_end = Shape::kM % kFragmentRows == 0
                                           ? tile.row_end
                                           : min(tile.row_end, tile.row + Shape::kM)};
    if (dtype == DType::f32) return store_float32(params, y, corner);

    // The XOR keeps the writes free of bank conflicts.
    const auto run_of = [&](uint32_t lane) -> OutputFragment& {
      return static_cast<OutputFragment*>(atom)[lane ^ (lane / 4 % 4)];
    };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      run_of(row_of(i) * 2 + col_of(i) / kSize).values[col_of(i) % kSize] = values[i];
    }
    __syncwarp();
    const OutputFragment run = run_of(ptx::lane_index());
    const uint32_t row = corner.row + ptx::lane_index() / 2;
    const uint32_t col = corner.col + ptx::lane_index() % 2 * kSize;
    if (row < corner.row_end && col < y.n) {
      epilogue::round_and_store({.data = y.data, .dtype = dtype},
                                params.y_index(y, tile.batch, row, col), run.values, y.n - col);
    }
  }

  // Eight lanes hold neighbours in a row, which as float32 fill a sector.
  __device__ void store_float32(const Params& params, const Result& y,
                                const OutputTile& corner) const {
    const uint32_t row = corner.row + row_of(0);
    const uint32_t col = corner.col + col_of(0);
    float* first = static_cast<float*>(y.data) + params.y_index(y, corner.batch, row, col);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t down = row_of(i) - row_of(0);
      const uint32_t right = col_of(i) - col_of(0);
      if (row + down < corner.row_end && col + right < y.n) {
        first[int64_t{down} * y.n + right] = values[i];
      }
    }
  }

  float values[kSize];
};

}  // namespace mirgemm::sm90
