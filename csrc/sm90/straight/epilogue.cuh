// The consumers' epilogue: scales, bias, one rounding, and the store. The tensor cores idle
// meanwhile, so each pass over the sums runs only if the call needs it.
//
// Each warp sends its own 16 rows through its own staging memory, in swizzle atoms of 8 rows by 128
// bytes. No barrier joins the warps, and the last atoms drain under the next K loop.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90::straight {

template <typename C>
class Epilogue {
 public:
  using Sums = float[C::kSums];

  __device__ Epilogue(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), shared_(shared), ring_(shared.epilogue_ring), warp_(warp) {}

  __device__ void run(Sums& sums) {
    ring_.wait_until_full();
    const Origin tile = shared_.epilogue.origin;
    if constexpr (C::kHasScales) scale(sums);
    ring_.release();

    const Origin origin{.row = ptx::uniform(tile.row) + warp_ * kWarpRows,
                        .col = ptx::uniform(tile.col),
                        .batch = C::kHasScales ? 0 : ptx::uniform(tile.batch),
                        .row_end = C::kGrouped ? ptx::uniform(tile.row_end) : params_.m};
    if (origin.row >= origin.row_end) return;
    if (!params_.y_has_map) {
      store_unaligned(sums, origin);
    } else if (params_.y.dtype == DType::bf16) {
      store<DType::bf16>(sums, origin);
    } else if (params_.y.dtype == DType::f16) {
      store<DType::f16>(sums, origin);
    } else {
      store<DType::f32>(sums, origin);
    }
  }

  // Waits until TMA has read all but this warp's last kPending batches.
  template <int kPending = 0>
  __device__ static void drain() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
    __syncwarp();
  }

 private:
  // Atoms that share one proxy fence. One batch is filled while others drain.
  static constexpr int kBatchAtoms = C::kStagingAtoms >= 4 ? 2 : 1;
  static constexpr int kBatches = C::kStagingAtoms / kBatchAtoms;

  // Atoms come in pairs, one above the other. A last pair that would reach into the next tile
  // steps back, and repeats a few columns.
  template <DType kOut>
  struct Atoms {
    static constexpr int kCols = kSwizzleBytes / bytes_of(kOut);
    static constexpr int kCount = 2 * ceil_div(C::kTileN, kCols);

    __device__ static int row(int atom) { return atom % 2 * kAtomRows; }
    __device__ static int col(int atom) { return min(atom / 2 * kCols, C::kTileN - kCols); }
  };

  // Calls update(sum, value of its column, 0 or 1 for its row).
  template <typename Update>
  __device__ static void for_each_sum(Sums& sums, const float* columns, Update update) {
#pragma unroll
    for (int i = 0; i < C::kTileN / 2; i += 4) {
      const float2 pair = reinterpret_cast<const float2*>(columns)[i + ptx::lane_index() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) update(sums[i + j], j % 2 == 0 ? pair.x : pair.y, j / 2);
    }
  }

  // Scales are applied one after the other, as their product alone might underflow.
  __device__ void scale(Sums& sums) const {
    const auto& data = shared_.epilogue;
    const gpu::Scales& scales = params_.scales;
    const float* rows = data.x_scales + warp_ * kWarpRows + ptx::lane_index() / 4;
    if (scales.w_epilogue.varies_by_row()) {
      const float x[]{rows[0], rows[kAtomRows]};
      for_each_sum(sums, data.w_scales,
                   [&](float& sum, float w, int half) { sum = sum * w * x[half]; });
    } else if (scales.w_epilogue.is_given() || scales.x_epilogue.is_given()) {
      const float x[]{rows[0], rows[kAtomRows]};
      const float w = data.w_scales[0];
#pragma unroll
      for (int i = 0; i < C::kTileN / 2; ++i) sums[i] = sums[i] * w * x[i / 2 % 2];
    }
    if (scales.bias.is_given()) {
      for_each_sum(sums, data.bias, [](float& sum, float bias, int) { sum += bias; });
    }
  }

  __device__ static uint8_t* swizzled(uint8_t* atom, uint32_t row, uint32_t byte) {
    return atom + swizzled_offset(row, byte);
  }

  template <DType kOut>
  __device__ static void fill(uint8_t* staging, const Sums& sums, int atom) {
    // This thread's two neighbours in the atom's i-th 8 columns.
    const auto pair = [&](int i) {
      return sums + Atoms<kOut>::col(atom) / 2 + i * 4 + atom % 2 * 2;
    };
    const uint32_t lane = ptx::lane_index();
    if constexpr (kOut == DType::f32) {
#pragma unroll
      for (int i = 0; i < Atoms<kOut>::kCols / 8; ++i) {
        const uint32_t byte = (i * 4 + lane % 4) * sizeof(float2);
        *reinterpret_cast<float2*>(swizzled(staging, lane / 4, byte)) = {pair(i)[0], pair(i)[1]};
      }
    } else {
      const auto packed = [&](int i) { return ptx::pack<kOut>(pair(i)[0], pair(i)[1]); };
#pragma unroll
      for (int i = 0; i < Atoms<kOut>::kCols / 8; i += 4) {
        ptx::stmatrix_x4(swizzled(staging, lane % 8, (i + lane / 8) * kVectorBytes), packed(i),
                         packed(i + 1), packed(i + 2), packed(i + 3));
      }
    }
  }

  template <DType kOut>
  __device__ void store(const Sums& sums, Origin origin) const {
    namespace cp = cuda::ptx;
    using Atoms = Atoms<kOut>;
    if (C::kGrouped && origin.row_end - origin.row < kWarpRows)
      return store_last_rows<kOut>(sums, origin);
    const auto staging = [&](int atom) {
      return shared_.staging[warp_][atom % (kBatches * kBatchAtoms)];
    };
    drain();
#pragma unroll
    for (int first = 0; first < Atoms::kCount; first += kBatchAtoms) {
      if (first >= kBatches * kBatchAtoms) drain<kBatches - 1>();
#pragma unroll
      for (int atom = first; atom < first + kBatchAtoms; ++atom) {
        fill<kOut>(staging(atom), sums, atom);
      }
      cp::fence_proxy_async(cp::space_shared);
      __syncwarp();
      if (ptx::elect_one()) {
#pragma unroll
        for (int atom = first; atom < first + kBatchAtoms; ++atom) {
          // TMA drops what lies beyond y, but a coordinate must not wrap around at 2^31.
          const uint32_t col = min(origin.col + Atoms::col(atom), params_.n);
          const ptx::Corner corner(col, origin.row + Atoms::row(atom), origin.batch);
          cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared, &params_.y_map,
                                   corner.coordinates, staging(atom));
        }
        cp::cp_async_bulk_commit_group();
      }
    }
  }

  // TMA would stop at the end of y, but not at the end of an expert.
  template <DType kOut>
  __device__ void store_last_rows(const Sums& sums, Origin origin) const {
    using Pair = std::conditional_t<kOut == DType::f32, float2, uint32_t>;
    const uint32_t col = origin.col + ptx::lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = origin.row + half * kAtomRows + ptx::lane_index() / 4;
      if (row >= origin.row_end) return;
      Pair* pairs = static_cast<Pair*>(params_.y.data) + params_.y_index(0, row, col) / 2;
#pragma unroll
      for (int i = 0; i < C::kSums; i += 4) {
        if (col + 2 * i >= params_.n) continue;
        const float* values = sums + i + half * 2;
        if constexpr (kOut == DType::f32) {
          pairs[i] = {values[0], values[1]};
        } else {
          pairs[i] = ptx::pack<kOut>(values[0], values[1]);
        }
      }
    }
  }

  // For an N that leaves the rows of y unaligned, where TMA cannot write. Each lane takes one
  // column of a float32 atom.
  __device__ void store_unaligned(const Sums& sums, Origin origin) const {
    using Atoms = Atoms<DType::f32>;
    const uint32_t lane = ptx::lane_index();
    uint8_t* staging = shared_.staging[warp_][0];
#pragma unroll
    for (int atom = 0; atom < Atoms::kCount; ++atom) {
      fill<DType::f32>(staging, sums, atom);
      __syncwarp();
      const uint32_t top = origin.row + Atoms::row(atom);
      const uint32_t col = origin.col + Atoms::col(atom) + lane;
#pragma unroll 1
      for (uint32_t row = 0; row < kAtomRows && top + row < origin.row_end; ++row) {
        const float value = *reinterpret_cast<float*>(swizzled(staging, row, lane * sizeof(float)));
        const int64_t index = params_.y_index(origin.batch, top + row, col);
        if (col < params_.n) store_float(params_.y.data, params_.y.dtype, index, value);
      }
      __syncwarp();
    }
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  Cursor<1> ring_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90::straight
