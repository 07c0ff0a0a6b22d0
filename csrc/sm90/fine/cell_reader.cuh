// A consumer thread's view of a fine kernel's slab ring. cell_loader.cuh describes the slabs.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90::fine {

// One chunk's scales for a thread's sums in up to kCols of wgmma's columns.
template <typename C, int kCols>
struct Factors {
  static constexpr bool kByColumn = is_fp8(C::kXType) && C::kSegmentRows == 1;
  static constexpr int kLines = C::kSegmentRows == 1 ? 1 : kCols / C::kSegmentRows;

  __device__ void promote(float& sum, float partial, int i) const {
    if constexpr (kByColumn) partial *= of_column[i / 8 * 4 + i % 2 * 2 + i / 4 % 2];
    sum += partial * of_row[kLines == 1 ? 0 : i * 2 / C::kSegmentRows][i / 2 % 2];
  }

  float of_row[kLines][2];  // times that of each line of w, if those are not single rows
  float of_column[kByColumn ? kCols / 4 : 1];
};

template <typename C>
class CellReader {
 public:
  __device__ CellReader(const Params& /*params*/, SharedMemory<C>& shared, uint32_t warp)
      : shared_(shared), ring_(shared.slab_ring), warp_(warp) {}

  __device__ void open() {
    ring_.consumer_wait();
    cells_ = shared_.cells[ring_.slot()][0][0];
  }

  // To the open slab's next step.
  __device__ void advance() { cells_ += C::kChunks * kPlateLines; }

  __device__ void close() { ring_.consumer_release(); }

  template <int kCols>
  __device__ Factors<C, kCols> read(int chunk, int first_col = 0) const {
    using Factors = Factors<C, kCols>;
    const uint32_t lane = ptx::lane_index();
    const float2 rows = lines<float2>(kRowGroups + warp_, chunk)[lane / 4];
    Factors factors;
#pragma unroll
    for (int i = 0; i < Factors::kLines; ++i) {
      float line = 1.0F;
      if constexpr (C::kSegmentRows > 1)
        line = lines<float2>(0, chunk)[first_col / C::kSegmentRows + i].x;
      factors.of_row[i][0] = rows.x * line;
      factors.of_row[i][1] = rows.y * line;
    }
#pragma unroll
    for (int col = 0; Factors::kByColumn && col < kCols; col += kPlateLines) {
      const int group = kColumnGroups + (first_col + col) / kPlateLines;
      const float4 four = lines<float4>(group, chunk)[lane % 4];
      float* own = factors.of_column + col / 4;
      own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
    }
    return factors;
  }

 private:
  // Where the groups of wgmma's first and second operand begin.
  static constexpr int kRowGroups = C::kSwapAB ? 0 : C::kWGroups;
  static constexpr int kColumnGroups = C::kSwapAB ? C::kWGroups : 0;

  template <typename Vector>
  __device__ const Vector* lines(uint32_t group, int chunk) const {
    return reinterpret_cast<const Vector*>(cells_ + (group * C::kSlabChunks + chunk) * kPlateLines);
  }

  SharedMemory<C>& shared_;
  PipelineState<kScaleStages> ring_;
  uint32_t warp_;
  const float* cells_;  // the current step's, in the first group
};

}  // namespace mirgemm::sm90::fine
