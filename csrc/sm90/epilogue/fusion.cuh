// What a fused product does to a warp's accumulators after the bias, in registers: the activation,
// a gate's multiplication, the residual, and the scaling of an FP8 result.
//
// A thread has two rows, and two neighbours in every eight columns. So it has the same columns of
// both halves of a gated tile, and the four lanes of a quad hold whole groups of a row.
#pragma once

#include "epilogue/activation.h"
#include "ptx/convert.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/load.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Shape, bool kTakesResidual>
class RowMajorFusion {
  using WarpTile = typename Shape::WarpTile;

  static constexpr int kResidualBytes = 2;
  static constexpr int kPanelCols = kSwizzleBytes / kResidualBytes;

 public:
  static constexpr bool kExists = true;

  // Of the staging memory, that a residual passes through.
  static constexpr int kStagedPanels = kTakesResidual ? ceil_div(Shape::kOutCols, kPanelCols) : 0;

  __device__ static bool has_residual(const Params& params) {
    return kTakesResidual && params.fusion.residual.data != nullptr;
  }

  // For the scale warps. The tile's residual goes to L2 while its K loop runs.
  __device__ static void prefetch(const Params& params, const OutputTile& tile, uint32_t thread,
                                  uint32_t threads) {
    const Matrix& residual = params.fusion.residual;
    if (!has_residual(params)) return;
    const uint32_t bytes = min(params.n() - tile.col, Shape::kOutCols) * kResidualBytes;
    const uint32_t end = min(tile.row + Shape::kM, params.m);
#pragma unroll 1
    for (uint32_t row = tile.row + thread; row < end; row += threads) {
      ptx::prefetch_bytes(residual.row_data(row) + int64_t{tile.col} * kResidualBytes, bytes);
    }
  }

  // Copies a warp's rows of the residual to its panels. Loaded straight into the accumulators'
  // layout, each instruction would touch eight cache lines, and the tile would take 6000 cycles.
  // Rows beyond y repeat its last, and N is a multiple of 8.
  __device__ static void start_loading(const Params& params, uint32_t first_row, uint32_t first_col,
                                       auto panels) {
    constexpr int kRowLanes = kSwizzleBytes / kVectorBytes;
    const uint32_t lane = ptx::pinned(ptx::lane_index());  // or addresses would be kept, and spill
    const uint32_t byte = lane % kRowLanes * kVectorBytes;
    const uint32_t col = first_col + byte / kResidualBytes;
    const uint32_t end = min(first_col + Shape::kOutCols, params.n());
    ptx::wait_for_earlier_kernels();
#pragma unroll
    for (int top = 0; top < kWarpRows; top += ptx::kWarpSize / kRowLanes) {
      const uint32_t row = top + lane / kRowLanes;
      const uint8_t* source = params.fusion.residual.row_data(min(first_row + row, params.m - 1)) +
                              int64_t{col} * kResidualBytes;
#pragma unroll
      for (int panel = 0; panel < kStagedPanels; ++panel) {
        if (col + panel * kPanelCols >= end) break;
        ptx::cp_async(panels(panel) + swizzled_offset(row, byte), source + panel * kSwizzleBytes,
                      /*exists=*/true);
      }
    }
    ptx::cp_async_commit();
  }

  // `tile` starts at the warp's rows. The results are left in the first kResults accumulators.
  __device__ static void run(const Params& params, WarpTile& acc, const OutputTile& tile,
                             auto panels) {
    const Fusion& fusion = params.fusion;
    epilogue::activate_all(fusion.activation, reinterpret_cast<float (&)[kResults]>(acc));
    if constexpr (Shape::kIsGated) {
#pragma unroll
      for (int i = 0; i < kResults; ++i) acc[i] *= acc[kResults + i];
    }
    if (has_residual(params)) {
      ptx::cp_async_wait<0>();
      __syncwarp();
      fusion.residual.dtype == DType::bf16 ? add_residual<DType::bf16>(acc, panels)
                                           : add_residual<DType::f16>(acc, panels);
    }
    if constexpr (Shape::kOutCols % kFusedGroup == 0) {
      if (params.epilogue.y_type == DType::e4m3) scale_groups(params, acc, tile);
    }
  }

 private:
  static constexpr int kResults = Shape::kOutCols / 2;  // of one thread
  static constexpr int kQuadLanes = 4;

  // Of the thread's two.
  __device__ static uint32_t row_of(const OutputTile& tile, int half) {
    return tile.row + ptx::lane_index() / kQuadLanes + half * kAtomRows;
  }

  __device__ static float from_lane(float value, uint32_t quad_lane) {
    return __shfl_sync(ptx::kAllLanes, value, quad_lane, kQuadLanes);
  }

  // Columns beyond y get stale bytes, and are never stored.
  template <DType kType>
  __device__ static void add_residual(WarpTile& acc, auto panels) {
    const uint32_t lane = ptx::pinned(ptx::lane_index());
#pragma unroll
    for (int col = 0; col < Shape::kOutCols; col += 16) {
      const uint32_t byte = col % kPanelCols * kResidualBytes + lane / kWarpRows * kVectorBytes;
      uint32_t pairs[4];
      ptx::ldmatrix_x4(pairs, panels(col / kPanelCols) + swizzled_offset(lane % kWarpRows, byte));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = ptx::unpack<kType>(pairs[i]);
        acc[col / 2 + 2 * i] += values.x;
        acc[col / 2 + 2 * i + 1] += values.y;
      }
    }
  }

  // By quantize's rule. It writes each group's scale, and leaves only the rounding to be done. N is
  // a multiple of the group.
  __device__ static void scale_groups(const Params& params, WarpTile& acc, const OutputTile& tile) {
    constexpr int kGroupValues = kFusedGroup / 2;  // of one thread, in both rows
#pragma unroll
    for (int first = 0; first < kResults; first += kGroupValues) {
      float amax[2]{};
#pragma unroll
      for (int i = first; i < first + kGroupValues; ++i) {
        acc[i] = infinity_to_nan(acc[i]);
        amax[i / 2 % 2] = fmaxf(amax[i / 2 % 2], fabsf(acc[i]));
      }
      // Dividing is slow, so even lanes do it for the first row, and odd ones for the second.
      const uint32_t lane = ptx::lane_index() % kQuadLanes;
      const bool is_odd = lane % 2 == 1;
      float own =
          fmaxf(is_odd ? amax[1] : amax[0], from_lane(is_odd ? amax[0] : amax[1], lane ^ 1));
      own = fmaxf(own, from_lane(own, lane ^ 2));
      const float scale = params.fusion.rule.scale(own);
      const float inverse = 1.0F / scale;
      const float inverses[]{from_lane(inverse, 0), from_lane(inverse, 1)};
#pragma unroll
      for (int i = first; i < first + kGroupValues; ++i) acc[i] *= inverses[i / 2 % 2];

      const uint32_t col = tile.col + 2 * first;
      if (lane < 2 && row_of(tile, lane) < tile.row_end && col < params.n()) {
        params.fusion.y_scale.at_block(row_of(tile, lane), col / kFusedGroup) = scale;
      }
    }
  }
};

}  // namespace mirgemm::sm90
