// The wgrad kernel's epilogue. Each warp rounds the 16 rows of each pass into a swizzled panel of
// its own, 128 bytes of each at a time, and has TMA store that.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "sm90/wgrad/storage.cuh"

namespace mirgemm::sm90::wgrad_kernel {

class Epilogue {
 public:
  __device__ Epilogue(const Params& params, Storage& shared, uint32_t warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // The first lane has the work.
  __device__ __forceinline__ void run(const Accumulators& acc, int pass, const Work& work) const {
    const uint32_t row = ptx::uniform(work.row) + first_row_of(warp_, pass);
    const uint32_t col = ptx::uniform(work.col) + first_col_of(warp_);
    const uint32_t expert = ptx::uniform(work.expert);
    if (row >= params_.problem.n()) return;
    switch (params_.problem.y.dtype) {
      case DType::bf16: return store<DType::bf16>(acc[pass], row, col, expert);
      case DType::f16: return store<DType::f16>(acc[pass], row, col, expert);
      default: return store<DType::f32>(acc[pass], row, col, expert);
    }
  }

  // Waits until TMA has read the panel, if this thread asked it to.
  __device__ static void drain() { ptx::drain_stores(); }

 private:
  template <DType kOut>
  __device__ void store(const PassAccumulators& acc, uint32_t row, uint32_t first_col,
                        uint32_t expert) const {
    namespace cp = cuda::ptx;
    constexpr int kCols = kSwizzleBytes / bytes_of(kOut);
    uint8_t* panel = shared_.staging[warp_];
#pragma unroll
    for (int col = 0; col < kWarpgroupCols; col += kCols) {
      if (first_col + col >= params_.problem.k()) return;
      drain();
      __syncwarp();
      fill<kOut, kCols>(panel, acc + col / 2);
      cp::fence_proxy_async(cp::space_shared);
      __syncwarp();
      if (ptx::elect_one()) {
        const ptx::Corner corner(first_col + col, row, expert);
        cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared, &params_.y, corner.coordinates,
                                 panel);
        cp::cp_async_bulk_commit_group();
      }
    }
  }

  template <DType kOut, int kCols>
  __device__ static void fill(uint8_t* panel, const float* acc) {
    // Pinned, or the addresses for all types would be kept in registers through the K loop.
    const uint32_t lane = ptx::pinned(ptx::lane_index());
    if constexpr (kOut == DType::f32) {
      // Single floats, as vector stores would tie the accumulators to the partials' register banks.
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        const uint32_t byte = (i / 4 * 8 + lane % 4 * 2) * kFloatBytes;
        uint8_t* pair = panel + swizzled_offset(lane / 4 + i / 2 % 2 * kAtomRows, byte);
        reinterpret_cast<volatile float*>(pair)[i % 2] = acc[i];
      }
    } else {
      const auto packed = [&](int i) { return ptx::pack<kOut>(acc[i], acc[i + 1]); };
#pragma unroll
      for (int i = 0; i < kCols / 2; i += 8) {
        uint8_t* row =
            panel + swizzled_offset(lane % kWarpRows, (i / 4 + lane / 16) * kVectorBytes);
        ptx::stmatrix_x4(row, packed(i), packed(i + 2), packed(i + 4), packed(i + 6));
      }
    }
  }

  const Params& params_;
  Storage& shared_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90::wgrad_kernel
