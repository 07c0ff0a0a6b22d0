// Where a block's DualTile lies, in x and in the results.
#pragma once

#include "core/device.h"
#include "core/runtime.h"
#include "core/tile_schedule.h"
#include "ptx/load.cuh"
#include "quantize/dual_tile.cuh"

namespace mirgemm::gpu {

// The rows of x that make one K step of the transpose.
struct alignas(kVectorBytes) StepRows {
  uint32_t first;
  int count;
  uint32_t expert;  // the number of experts, for rows that have none
};

// The tiles that cover a matrix with the problem's rows.
struct DualGrid {
  TileSchedule schedule;
  const StepRows* steps = nullptr;  // with a routing, for each row of tiles
};

// With a routing, this launches a small kernel that lists the steps.
DualGrid cover_rows(const DualQuantizeProblem& problem, int64_t cols, const DeviceInfo& device,
                    Runtime& runtime);

template <DType kX>
using StagedTile = Packet<kX>[kPacketSize][kDualThreads];

class DualPlace {
 public:
  __device__ DualPlace(const DualQuantizeProblem& problem, TileIndex tile, const StepRows* steps)
      : problem_(problem), tile_(tile), col_(int64_t{tile.n} * kDualSide) {
    const uint32_t first = tile.m * kStepRows;
    rows_ = steps != nullptr
                ? steps[tile.m]
                : StepRows{.first = first, .count = within(problem_.rows - first), .expert = 0};
  }

  __device__ bool is_unrouted() const {
    return problem_.routing.exists() && rows_.expert == problem_.routing.experts;
  }

  // Each of the eight lanes that share rows looks after one of them. This is that row of x, or -1
  // if it lies beyond x or beyond the expert.
  __device__ int32_t own_row() const {
    const int row = DualTile::fragment_row() * kPacketSize + threadIdx.x % kPacketSize;
    return row < rows_.count ? static_cast<int32_t>(rows_.first + row) : -1;
  }

  // What the lane that looks after the fragment's row i holds. For a whole warp.
  template <typename T>
  __device__ static T of_row(int i, T own) {
    return __shfl_sync(ptx::kAllLanes, own, i, kPacketSize);
  }

  // How many columns of x there are from the fragment's first on, up to a tile's.
  __device__ int own_cols(const Matrix& x) const { return within(x.cols - own_col()); }

  // What lies beyond x, or beyond the expert, becomes zeros.
  template <DType kX>
  __device__ void load(DualFragment<kX>& fragment, const Matrix& x) const {
    const int32_t source = own_row() < 0 ? -1 : max(problem_.source_row(own_row()), -1L);
    int32_t sources[kPacketSize];
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) sources[i] = of_row(i, source);

    const auto* first =
        static_cast<const uint8_t*>(x.data) + own_col() * x.col_stride * bytes_of(kX);
    const auto load_rows = [&](auto load_packet) {
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) {
        const uint8_t* address =
            first + static_cast<uint32_t>(sources[i]) * (x.row_stride * bytes_of(kX));
        fragment[i] = sources[i] >= 0 ? load_packet(address) : Packet<kX>{};
      }
    };
    if (x.col_stride == 1 && x.has_rows_on(kVectorBytes) && own_cols(x) >= kPacketSize) {
      load_rows(
          [](const void* at) { return Packet<kX>::template load_whole</*kLastUse=*/false>(at); });
    } else {
      load_rows([&](const void* at) { return Packet<kX>::gather(at, x.col_stride, own_cols(x)); });
    }
  }

  // Starts to copy the same to this thread's column of `packets`, from a 16-bit matrix with aligned
  // rows and with no index.
  template <DType kX>
  __device__ void stage(StagedTile<kX>& packets, const Matrix& x) const {
    const int first = DualTile::fragment_row() * kPacketSize;
    const int cols = own_cols(x);
    const int count = cols > 0 ? rows_.count - first : 0;
    const int64_t pitch = x.row_stride * bytes_of(kX);
    const auto* address = static_cast<const uint8_t*>(x.data) + (rows_.first + first) * pitch +
                          own_col() * bytes_of(kX);
    if (cols > 0 && cols < kPacketSize) {  // x's memory may end within this packet
#pragma unroll 1
      for (int i = 0; i < kPacketSize; ++i, address += pitch) {
        packets[i][threadIdx.x] = Packet<kX>::gather(address, 1, i < count ? cols : 0);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i, address += pitch) {
      ptx::cp_async(&packets[i][threadIdx.x], i < count ? address : x.data, i < count);
    }
  }

  // The result whose rows this thread's line is among.
  __device__ const DualOutput& output() const {
    return DualTile::has_column() ? problem_.transposed : problem_.as_is;
  }

  // The index of the scale of this thread's line, or -1 if it has none or leaves it to another.
  __device__ int64_t scale_index() const {
    const int line = DualTile::line();
    const int64_t step = tile_.batch * problem_.steps() + tile_.m;
    const int64_t tiles_n = ceil_div(problem_.cols(), kDualSide);
    const Granularity granularity = problem_.granularity;
    if (output().codes == nullptr) return -1;
    if (granularity == Granularity::tensor) return line == 0 ? 0 : -1;
    if (granularity == Granularity::block) return line == 0 ? step * tiles_n + tile_.n : -1;

    if (!DualTile::has_column()) {
      if (line >= rows_.count) return -1;
      const int64_t row = first_row() + line;
      return granularity == Granularity::row ? row : row * tiles_n + tile_.n;
    }
    const int64_t col = col_ + line;
    if (col >= problem_.cols() || tile_.m >= problem_.steps()) return -1;
    if (granularity == Granularity::group) return step * problem_.cols() + col;
    return is_unrouted() ? -1 : (tile_.batch + rows_.expert) * problem_.cols() + col;
  }

  __device__ CodeWindow as_is() const {
    const DualOutput& out = problem_.as_is;
    return {.corner = out.codes + first_row() * out.pitch + col_,
            .pitch = out.pitch,
            .rows = rows_.count,
            .bytes = within(out.pitch - col_)};
  }

  __device__ CodeWindow transposed() const {
    const DualOutput& out = problem_.transposed;
    const int64_t byte = int64_t{tile_.m} * kStepRows;
    return {.corner = out.codes + (tile_.batch * problem_.cols() + col_) * out.pitch + byte,
            .pitch = out.pitch,
            .rows = within(problem_.cols() - col_),
            .bytes = within(out.pitch - byte)};
  }

 private:
  __device__ static int within(int64_t left) { return min(left, int64_t{kDualSide}); }

  // The first of this thread's fragment.
  __device__ int64_t own_col() const { return col_ + DualTile::fragment_col() * kPacketSize; }

  // Counted through all matrices.
  __device__ int64_t first_row() const { return tile_.batch * problem_.rows + rows_.first; }

  const DualQuantizeProblem& problem_;
  TileIndex tile_;
  int64_t col_;
  StepRows rows_;
};

}  // namespace mirgemm::gpu
