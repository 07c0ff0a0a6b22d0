// Where a block's DualTile lies, in x and in the results.
#pragma once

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

template <DType kX>
using StagedTile = Packet<kX>[kPacketSize][kDualThreads];

class DualPlace {
 public:
  // With a routing, `steps` lists all that the grid has.
  __device__ DualPlace(const DualQuantizeProblem& problem, TileIndex tile,
                       const StepRows* steps = nullptr)
      : problem_(problem), tile_(tile), col_(int64_t{tile.n} * kDualSide) {
    const uint32_t first = tile.m * kStepRows;
    rows_ = steps != nullptr
                ? steps[tile.m]
                : StepRows{.first = first, .count = within(problem_.rows - first), .expert = 0};
  }

  __device__ bool is_unrouted() const {
    return problem_.routing.exists() && rows_.expert == problem_.routing.experts;
  }

  // From a matrix of x's shape. What lies beyond that, or beyond the expert, becomes zeros.
  template <DType kX>
  __device__ void load(DualFragment<kX>& fragment, const Matrix& x) const {
    const int64_t col = own_col();
    const auto load_rows = [&](auto load_packet) {
      // All indices come first, or each row's load would wait for its own.
      int32_t sources[kPacketSize];
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) {
        const int row = DualTile::fragment_row() * kPacketSize + i;
        sources[i] = row < rows_.count ? max(problem_.source_row(rows_.first + row), -1L) : -1;
      }
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) {
        fragment[i] = sources[i] >= 0 ? load_packet(sources[i]) : Packet<kX>{};
      }
    };
    if (x.col_stride == 1 && x.has_rows_on(kVectorBytes) && col + kPacketSize <= x.cols) {
      const auto* first = static_cast<const uint8_t*>(x.data) + col * bytes_of(kX);
      load_rows([&](int64_t row) {
        return Packet<kX>::template load_whole</*kLastUse=*/false>(first + row * x.row_stride *
                                                                               bytes_of(kX));
      });
    } else {
      load_rows([&](int64_t row) {
        return Packet<kX>::gather(x.row_data(row) + col * x.col_stride * bytes_of(kX), x.col_stride,
                                  own_cols());
      });
    }
  }

  // Starts to copy the fragment to this thread's column of `packets`, from a 16-bit matrix with
  // aligned rows and with no index. A row's last packet comes whole, with whatever follows the row.
  template <DType kX>
  __device__ void stage(StagedTile<kX>& packets, const Matrix& x) const {
    const int first = DualTile::fragment_row() * kPacketSize;
    const int count = own_cols() > 0 ? rows_.count - first : 0;
    const uint8_t* address = x.row_data(rows_.first + first) + own_col() * bytes_of(kX);
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i, address += x.row_stride * bytes_of(kX)) {
      ptx::cp_async(&packets[i][threadIdx.x], i < count ? address : x.data, i < count);
    }
  }

  // Clears what was made from beyond the rows.
  template <DType kX>
  __device__ void trim(DualFragment<kX>& fragment) const {
    if (problem_.cols() % kPacketSize == 0) return;
#pragma unroll
    for (int i = 0; i < kPacketSize / 2; ++i) {
      const int left = own_cols() - 2 * i;
      const uint32_t mask = left > 1 ? 0xFFFFFFFF : left > 0 ? 0xFFFF : 0;
#pragma unroll
      for (int row = 0; row < kPacketSize; ++row) fragment[row].words[i] &= mask;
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

  // The first of this thread's fragment, and how many there are from it on, up to a tile's.
  __device__ int64_t own_col() const { return col_ + DualTile::fragment_col() * kPacketSize; }
  __device__ int own_cols() const { return within(problem_.cols() - own_col()); }

  // Counted through all matrices.
  __device__ int64_t first_row() const { return tile_.batch * problem_.rows + rows_.first; }

  const DualQuantizeProblem& problem_;
  TileIndex tile_;
  int64_t col_;
  StepRows rows_;
};

}  // namespace mirgemm::gpu
