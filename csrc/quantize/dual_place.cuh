// Where a block's DualTile lies, in x and in the results.
#pragma once

#include "core/tile_schedule.h"
#include "ptx/load.cuh"
#include "quantize/dual_tile.cuh"

namespace mirgemm::gpu {

// The rows of x that make one K step of the transpose.
struct alignas(kVectorBytes) StepRows {
  static constexpr uint32_t kNoExpert = UINT32_MAX;

  uint32_t first;
  int count;
  uint32_t expert;
};

// What the host works out for all blocks, which count in 32 bits wherever they can.
struct DualGeometry {
  explicit DualGeometry(const DualQuantizeProblem& problem)
      : rows(problem.rows),
        cols(problem.cols()),
        steps(problem.steps()),
        tiles_n(ceil_div(problem.cols(), kDualSide)),
        sides{problem.as_is.codes != nullptr, problem.transposed.codes != nullptr},
        has_vectors(problem.x.values.has_rows_on(kVectorBytes) &&
                    problem.x.batch_bytes() % kVectorBytes == 0 &&
                    problem.x.values.pitch_bytes() <= UINT32_MAX),
        x_pitch(problem.x.values.pitch_bytes()) {}

  uint32_t rows;
  uint32_t cols;
  uint32_t steps;
  uint32_t tiles_n;
  DualSides sides;
  bool has_vectors;  // x can be loaded in whole packets
  uint32_t x_pitch;  // in bytes, if so
  // With a routing or an index, for each row of tiles. The second holds the rows of x that its
  // kStepRows rows come from, or -1, so that a block need not first wait for its StepRows.
  const StepRows* listed = nullptr;
  const int32_t* sources = nullptr;
};

template <DType kX>
using StagedTile = Packet<kX>[kPacketSize][kDualThreads];

class DualPlace {
 public:
  __device__ DualPlace(const DualQuantizeProblem& problem, const DualGeometry& geometry,
                       TileIndex tile)
      : problem_(problem), geometry_(geometry), tile_(tile), col_(tile.n * kDualSide) {
    const uint32_t first = tile.m * kStepRows;
    rows_ = geometry.listed != nullptr
                ? geometry.listed[tile.m]
                : StepRows{.first = first,
                           .count = within(static_cast<int>(geometry.rows - first)),
                           .expert = 0};
  }

  __device__ bool is_unrouted() const { return rows_.expert == StepRows::kNoExpert; }

  __device__ bool is_empty() const { return rows_.count == 0; }

  // The last tile of an expert has no rows for half of its warps, on average.
  __device__ bool warp_has_rows() const {
    constexpr int kWarpRows = ptx::kWarpSize / kDualFragments * kPacketSize;
    return ptx::warp_index() * kWarpRows < rows_.count;
  }

  // Each of the eight lanes that share rows looks after one of them. This is that row of x, or -1
  // if it lies beyond x or beyond the expert.
  __device__ int32_t own_row() const {
    return row_in_tile() < rows_.count ? static_cast<int32_t>(rows_.first + row_in_tile()) : -1;
  }

  // What the lane that looks after the fragment's row i holds. For a whole warp.
  template <typename T>
  __device__ static T of_row(int i, T own) {
    return __shfl_sync(ptx::kAllLanes, own, i, kPacketSize);
  }

  // How many columns of x there are from the fragment's first on, up to a tile's.
  __device__ int own_cols(const Matrix& x) const {
    return within(static_cast<int>(x.cols - own_col()));
  }

  // What lies beyond x, or beyond the expert, becomes zeros.
  template <bool kLastUse = false, DType kX>
  __device__ void load(DualFragment<kX>& fragment) const {
    const Matrix& x = problem_.x.values;
    const int32_t source = geometry_.sources != nullptr
                               ? geometry_.sources[cell(tile_.m, kStepRows, row_in_tile())]
                               : own_row();
    int32_t sources[kPacketSize];
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) sources[i] = of_row(i, source);

    const auto* first = static_cast<const uint8_t*>(x.data) +
                        (tile_.batch * problem_.x.batch_stride + own_col()) * bytes_of(kX);
    if (geometry_.has_vectors && own_cols(x) >= kPacketSize) {
#pragma unroll
      for (int i = 0; i < kPacketSize; ++i) {
        const void* packet = ptx::row_address(first, sources[i], geometry_.x_pitch);
        fragment[i] =
            sources[i] >= 0 ? Packet<kX>::template load_whole<kLastUse>(packet) : Packet<kX>{};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      fragment[i] = Packet<kX>::gather(first + sources[i] * x.row_stride * bytes_of(kX), 1,
                                       sources[i] >= 0 ? own_cols(x) : 0);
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
                          size_t{own_col()} * bytes_of(kX);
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

  // Those of the result whose rows this thread's line is among.
  __device__ float* scales() const {
    return DualTile::has_column() ? problem_.transposed.scales : problem_.as_is.scales;
  }

  // The index of the scale of this thread's line, or -1 if it has none or leaves it to another.
  __device__ int64_t scale_index() const {
    const uint32_t line = DualTile::line();
    const Granularity granularity = problem_.granularity;
    const bool by_row = granularity == Granularity::row;
    const uint32_t step = tile_.batch * geometry_.steps + tile_.m;
    if (!(DualTile::has_column() ? geometry_.sides.transposed : geometry_.sides.as_is)) return -1;
    if (!by_row && granularity != Granularity::group) {
      if (line != 0) return -1;
      return granularity == Granularity::tensor ? 0 : cell(step, geometry_.tiles_n, tile_.n);
    }
    if (!DualTile::has_column()) {
      if (line >= rows_.count) return -1;
      return by_row ? first_row() + line : (first_row() + line) * geometry_.tiles_n + tile_.n;
    }
    if (col_ + line >= geometry_.cols || (by_row ? is_unrouted() : tile_.m >= geometry_.steps))
      return -1;
    return cell(by_row ? tile_.batch + rows_.expert : step, geometry_.cols, col_ + line);
  }

  __device__ CodeWindow as_is() const {
    const DualOutput& out = problem_.as_is;
    const auto pitch = static_cast<uint32_t>(out.pitch);
    return {.corner = out.codes + first_row() * pitch + col_,
            .pitch = pitch,
            .rows = rows_.count,
            .bytes = within(pitch - col_)};
  }

  __device__ CodeWindow transposed() const {
    const DualOutput& out = problem_.transposed;
    const int64_t byte = int64_t{tile_.m} * kStepRows;
    return {.corner = out.codes + cell(tile_.batch, geometry_.cols, col_) * out.pitch + byte,
            .pitch = out.pitch,
            .rows = within(geometry_.cols - col_),
            .bytes = within(out.pitch - byte)};
  }

 private:
  template <typename Count>
  __device__ static int within(Count left) {
    return min(left, Count{kDualSide});
  }

  __device__ static int64_t cell(uint32_t row, uint32_t cols, uint32_t col) {
    return uint64_t{row} * cols + col;
  }

  __device__ static int row_in_tile() {
    return DualTile::fragment_row() * kPacketSize + threadIdx.x % kPacketSize;
  }

  // The first of this thread's fragment.
  __device__ uint32_t own_col() const { return col_ + DualTile::fragment_col() * kPacketSize; }

  // Counted through all matrices.
  __device__ int64_t first_row() const { return cell(tile_.batch, geometry_.rows, rows_.first); }

  const DualQuantizeProblem& problem_;
  const DualGeometry& geometry_;
  TileIndex tile_;
  uint32_t col_;
  StepRows rows_;
};

}  // namespace mirgemm::gpu
