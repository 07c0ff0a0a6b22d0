// The consumers' epilogue: scales, bias, one rounding, and the store. The tensor cores idle
// meanwhile, so each pass over the sums runs only if the call needs it.
//
// The sums go through staging memory, in swizzled panels that are 128 bytes wide. L2 takes in
// writes far more slowly than all SMs can make them, so a 16-bit tile is staged whole, and TMA
// drains it under the next K loop. Issuing a box holds a warp up, so each covers a warpgroup's
// rows, unless they may belong to several experts.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/stmatrix.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90::straight {

template <typename C>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), shared_(shared), ring_(shared.epilogue_ring), warp_(warp) {
    if (C::kPingPong && warp >= C::kTeamWarps) ring_.advance();
  }

  __device__ void run(float (&sums)[C::kAccumulators]) {
    ring_.consumer_wait();
    const EpilogueData<C>& data = shared_.epilogues[ring_.slot()];
    const WorkTile tile = data.origin;
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      if constexpr (C::kHasScales) scale(strip_of<C>(sums, strip), data, first_row(strip));
    }
    ring_.consumer_release();
    if (C::kPingPong) ring_.advance();

#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      store(strip_of<C>(sums, strip),
            {.row = ptx::uniform(tile.row) + first_row(strip),
             .col = ptx::uniform(tile.col),
             .batch = C::kHasScales ? 0 : ptx::uniform(tile.batch),
             .row_end = C::kGrouped ? ptx::uniform(tile.row_end) : params_.m});
    }
  }

  // Waits until TMA has read all but the last kPending batches that this thread gave it.
  template <int kPending = 0>
  __device__ static void drain() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
  }

 private:
  using Accumulators = WarpTileAccumulators<C>;

  static constexpr int kStoreWarps = C::kStoreRows / kWarpRows;
  static constexpr int kPanelBytes = kWarpRows * kSwizzleBytes;  // of one warp
  static constexpr int kStagingPanels = C::kStagingAtoms * kAtomBytes / kPanelBytes;

  // This warp's, within the tile.
  __device__ uint32_t first_row(int strip) const {
    return strip * ptx::kWgmmaRows + (C::kPingPong ? warp_ % kGroupWarps : warp_) * kWarpRows;
  }

  __device__ void meet() const {
    kStoreWarps == 1 ? __syncwarp() : ptx::sync_warpgroup(warp_ / kGroupWarps);
  }

  // A last panel that would reach into the next tile steps back, and repeats a few columns.
  template <DType kOut>
  struct Panels {
    static constexpr int kCols = std::min(kSwizzleBytes / bytes_of(kOut), C::kTileN);
    static constexpr int kCount = ceil_div(C::kTileN, kCols);

    __device__ static int col(int panel) { return min(panel * kCols, C::kTileN - kCols); }
  };

  // Calls update(sum, value of its column, 0 or 1 for its row).
  template <typename Update>
  __device__ static void for_each_sum(Accumulators& sums, const float* columns, Update update) {
#pragma unroll
    for (int i = 0; i < C::kTileN / 2; i += 4) {
      const float2 pair = reinterpret_cast<const float2*>(columns)[i + ptx::lane_index() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) update(sums[i + j], j % 2 == 0 ? pair.x : pair.y, j / 2);
    }
  }

  // Scales are applied one after the other, as their product alone might underflow.
  __device__ void scale(Accumulators& sums, const EpilogueData<C>& data, uint32_t first_row) const {
    const gpu::Scales& scales = params_.scales;
    const float* rows = data.x_scales + first_row + ptx::lane_index() / 4;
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

  __device__ uint8_t* staging(int panel) const {
    const uint32_t member = warp_ % kStoreWarps;
    return shared_.staging[warp_ - member][0] +
           (panel % kStagingPanels * kStoreWarps + member) * kPanelBytes;
  }

  // A vector would tie each sum to the register bank of its partial sum. With a scale as its third
  // operand, promotion would then wait for that bank.
  __device__ static void store_pair(void* place, const float* values) {
    if constexpr (C::kScalesInLoop) {
      static_cast<volatile float*>(place)[0] = values[0];
      static_cast<volatile float*>(place)[1] = values[1];
    } else {
      *static_cast<float2*>(place) = {values[0], values[1]};
    }
  }

  template <DType kOut>
  __device__ static void fill(uint8_t* staging, const Accumulators& sums, int panel) {
    const uint32_t lane = ptx::lane_index();
    const float* first = sums + Panels<kOut>::col(panel) / 2;
    if constexpr (kOut == DType::f32) {
#pragma unroll
      for (int i = 0; i < Panels<kOut>::kCols / 2; i += 2) {
        const uint32_t row = lane / 4 + i / 2 % 2 * kAtomRows;
        const uint32_t byte = (i / 4 * 4 + lane % 4) * sizeof(float2);
        store_pair(staging + swizzled_offset(row, byte), first + i);
      }
    } else {
      const auto packed = [&](int i) { return ptx::pack<kOut>(first[i], first[i + 1]); };
#pragma unroll
      for (int i = 0; i < Panels<kOut>::kCols / 2; i += 8) {
        const uint32_t byte = (i / 4 + lane / kWarpRows) * kVectorBytes;
        ptx::stmatrix_x4(staging + swizzled_offset(lane % kWarpRows, byte), packed(i),
                         packed(i + 2), packed(i + 4), packed(i + 6));
      }
    }
  }

  __device__ void store(const Accumulators& sums, WorkTile origin) const {
    if (origin.row - warp_ % kStoreWarps * kWarpRows >= origin.row_end) return;
    if (params_.y.dtype == DType::bf16) {
      store<DType::bf16>(sums, origin);
    } else if (params_.y.dtype == DType::f16) {
      store<DType::f16>(sums, origin);
    } else {
      store<DType::f32>(sums, origin);
    }
  }

  template <DType kOut>
  __device__ void store(const Accumulators& sums, WorkTile origin) const {
    if (!params_.y_has_map) {
      store_by_threads<kOut>(sums, origin);
    } else if (C::kGrouped && origin.row_end - origin.row < kWarpRows) {
      store_last_rows<kOut>(sums, origin);
    } else {
      store_by_tma<kOut>(sums, origin);
    }
  }

  template <DType kOut>
  __device__ void store_by_tma(const Accumulators& sums, WorkTile origin) const {
    namespace cp = cuda::ptx;
    using Panels = Panels<kOut>;
    // The first panels leave while the others are filled.
    constexpr bool kReuses = C::kGrouped && Panels::kCount > kStagingPanels;
    constexpr int kBatch = kStagingPanels % 2 == 0 && !kReuses ? 2 : 1;
#pragma unroll
    for (int first = 0; first < Panels::kCount; first += kBatch) {
      const int end = min(first + kBatch, Panels::kCount);
      if (first == 0 || first >= kStagingPanels) {
        first == 0 ? drain() : drain<kStagingPanels / kBatch - 1>();
        meet();
      }
#pragma unroll
      for (int panel = first; panel < end; ++panel) fill<kOut>(staging(panel), sums, panel);
      cp::fence_proxy_async(cp::space_shared);
      meet();
      if (warp_ % kStoreWarps == 0 && ptx::elect_one()) {
#pragma unroll
        for (int panel = first; panel < end; ++panel) {
          // TMA drops what lies beyond y, but a coordinate must not wrap around at 2^31.
          const uint32_t col = min(origin.col + Panels::col(panel), params_.n);
          const ptx::Corner corner(col, origin.row, origin.batch);
          cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared, &params_.y_map,
                                   corner.coordinates, staging(panel));
        }
        cp::cp_async_bulk_commit_group();
      }
    }
  }

  // TMA would stop at the end of y, but not at the end of an expert.
  template <DType kOut>
  __device__ void store_last_rows(const Accumulators& sums, WorkTile origin) const {
    using Pair = std::conditional_t<kOut == DType::f32, float2, uint32_t>;
    const uint32_t col = origin.col + ptx::lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = origin.row + half * kAtomRows + ptx::lane_index() / 4;
      if (row >= origin.row_end) return;
      Pair* pairs = static_cast<Pair*>(params_.y.data) + params_.y_index(0, row, col) / 2;
#pragma unroll
      for (int i = 0; i < C::kAccumulators; i += 4) {
        if (col + 2 * i >= params_.n) continue;
        const float* values = sums + i + half * 2;
        if constexpr (kOut == DType::f32) {
          store_pair(pairs + i, values);
        } else {
          pairs[i] = ptx::pack<kOut>(values[0], values[1]);
        }
      }
    }
  }

  // For an N that leaves the rows of y unaligned, and for tiles narrower than a panel.
  template <DType kOut>
  __device__ void store_by_threads(const Accumulators& sums, WorkTile origin) const {
    using Panels = Panels<kOut>;
    if (origin.row >= origin.row_end) return;
    __syncwarp();  // or ptxas hoists this path's work, and the float32 kernels spill
#pragma unroll 1
    for (int panel = 0; panel < Panels::kCount; ++panel) {
      const uint32_t col = origin.col + Panels::col(panel);
      if (col >= params_.n) return;
#pragma unroll
      for (int i = 0; i < Panels::kCount; ++i) {
        if (i == panel) fill<kOut>(staging(0), sums, i);
      }
      __syncwarp();
      uint8_t* corner = static_cast<uint8_t*>(params_.y.data) +
                        params_.y_index(origin.batch, origin.row, col) * bytes_of(kOut);
      const uint32_t rows = origin.row_end - origin.row;
      const uint32_t bytes = min(params_.n - col, Panels::kCols) * bytes_of(kOut);
      if (kOut == DType::f32 || params_.n % 2 == 0) {
        copy_panel<uint32_t, kOut>(corner, rows, bytes);
      } else {
        copy_panel<uint16_t, kOut>(corner, rows, bytes);
      }
      __syncwarp();
    }
  }

  // The first `bytes` of each row.
  template <typename Word, DType kOut>
  __device__ void copy_panel(uint8_t* corner, uint32_t rows, uint32_t bytes) const {
    const int64_t pitch = int64_t{params_.n} * bytes_of(kOut);
#pragma unroll 1
    for (uint32_t byte = ptx::lane_index() * sizeof(Word); byte < bytes;
         byte += ptx::kWarpSize * sizeof(Word)) {
      Word words[kWarpRows];
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        words[row] = *reinterpret_cast<const Word*>(staging(0) + swizzled_offset(row, byte));
      }
      uint8_t* place = corner + byte;
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row, place += pitch) {
        if (row < rows) *reinterpret_cast<Word*>(place) = words[row];
      }
    }
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  PipelineState<C::kTeams> ring_;
  uint32_t warp_;
};

}  // namespace mirgemm::sm90::straight
