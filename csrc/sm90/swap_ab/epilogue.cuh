// The consumers' epilogue: scales, bias, one rounding, and the store.
//
// All SMs end their tiles together, and L2 takes in writes far more slowly than they can make them.
// So a large 16-bit tile is staged whole, and TMA drains it under the next K loop.
#pragma once

#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "sm90/swap_ab/exchange.cuh"

namespace mirgemm::sm90::swap_ab {

template <typename C>
class Epilogue {
 public:
  using Accumulators = float[C::kAccumulators];

  __device__ Epilogue(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), shared_(shared), ring_(shared.epilogue_ring), warp_(warp) {
    if (C::kStagesTile && params.y_has_map) ptx::prefetch_tensor_map(&params.y_map);
  }

  __device__ void run(const Accumulators& sums) {
    ring_.consumer_wait();
    const WorkTile tile = shared_.epilogues[0].origin;
    const auto finish = [&](const Patch& patch, PatchPlace place, void* atom) {
      store_patch<C>(params_, with_scales_and_bias(patch, place, shared_), place, tile, atom);
    };
    if (is_split()) {
      const ClusterReduction<C> exchange(params_, shared_, warp_, tile);
      exchange.send(sums);
      exchange.receive(finish);
    } else if (!C::kStagesTile || !params_.y_has_map) {
#pragma unroll
      for (uint32_t band = 0; band < C::kBands; ++band) {
        if (C::kGrouped && band > 0 && tile.row + band * kFragmentRows >= tile.row_end) break;
        finish(Patch::of(sums, band), {band, warp_}, shared_.staging[warp_]);
      }
    } else if (params_.y.dtype == DType::bf16) {
      stage_and_store<DType::bf16>(sums, tile);
    } else {
      stage_and_store<DType::f16>(sums, tile);
    }
    ring_.consumer_release();
  }

  // Waits until TMA has read what this thread asked it to store.
  __device__ static void drain() {
    if constexpr (C::kStagesTile) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

 private:
  __device__ bool is_split() const { return C::kCanSplit && params_.split.parts() > 1; }

  // A warpgroup's 64 columns of y make one swizzled panel.
  template <DType kOut>
  __device__ void stage_and_store(const Accumulators& sums, WorkTile tile) const {
#pragma unroll
    for (int top = 0; top < C::kTileM; top += C::kStoreRows) stage_and_store<kOut>(sums, tile, top);
  }

  template <DType kOut>
  __device__ void stage_and_store(const Accumulators& sums, WorkTile tile, uint32_t top) const {
    namespace cp = cuda::ptx;
    const uint32_t group = warp_ / kGroupWarps;
    const uint32_t lane = ptx::lane_index();
    uint8_t* panel = shared_.staging[group * kGroupWarps][0];
    uint8_t* own_row =
        panel + swizzled_offset(lane / 16 * kAtomRows + lane % kAtomRows,
                                (warp_ % kGroupWarps * 2 + lane / kAtomRows % 2) * kVectorBytes);
    drain();
    ptx::sync_warpgroup(group);
#pragma unroll
    for (uint32_t row = 0; row < C::kStoreRows; row += kFragmentRows) {
      const uint32_t band = (top + row) / kFragmentRows;
      const Patch patch = with_scales_and_bias(Patch::of(sums, band), {band, warp_}, shared_);
      const auto packed = [&](int i) {
        return ptx::pack<kOut>(patch.values[i], patch.values[i + 1]);
      };
      ptx::stmatrix_x4_transposed(own_row + row * kSwizzleBytes, packed(0), packed(2), packed(4),
                                  packed(6));
    }
    cp::fence_proxy_async(cp::space_shared);
    ptx::sync_warpgroup(group);
    if (warp_ % kGroupWarps == 0 && ptx::elect_one()) {
      // TMA drops what lies beyond y, but a coordinate must not wrap around at 2^31.
      const uint32_t col = min(tile.col + group * ptx::kWgmmaRows, params_.n);
      const ptx::Corner corner(col, min(tile.row + top, params_.m), tile.batch);
      cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared, &params_.y_map,
                               corner.coordinates, panel);
      cp::cp_async_bulk_commit_group();
    }
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  PipelineState<1> ring_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90::swap_ab
