// A tile of one operand in shared memory, in its stored type, and how a block fills it.
#pragma once

#include "cuda/packet.cuh"
#include "ptx/load.cuh"
#include "ptx/stmatrix.cuh"

namespace mirgemm::portable {

// A warp reads 32 values of K from each of 8 rows that lie kRowStep apart. The swizzle moves the
// rows that are read in the same cycle into different banks. FP8 tensor cores take their operands
// unchanged, so ldmatrix can read them into just the registers where they are needed.
template <DType kElement, int kHeight, int kWidth, int kRowStep, bool kByLdmatrix>
class SharedTile {
 public:
  static constexpr DType kType = kElement;
  static constexpr int kRows = kHeight;
  static constexpr int kCols = kWidth;

  // The swizzle keeps each aligned 16 bytes together.
  __device__ uint8_t* at(uint32_t row, uint32_t col) { return bytes_ + offset(row, col); }

  __device__ gpu::Packet<kType> packet(uint32_t row, uint32_t col) const {
    if constexpr (kType == DType::f32) {
      const auto first = reinterpret_cast<const uint4&>(bytes_[offset(row, col)]);
      const auto second = reinterpret_cast<const uint4&>(bytes_[offset(row, col + 4)]);
      return {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    } else {
      return reinterpret_cast<const gpu::Packet<kType>&>(bytes_[offset(row, col)]);
    }
  }

  // Four matrices of 8 rows by 16 values. Each lane names one of those 32 rows, and gets from every
  // matrix the values from 4 * (lane % 4) on, of row lane / 4.
  __device__ void load_matrices(uint32_t (&fours)[4], uint32_t row, uint32_t col) const {
    ptx::ldmatrix_x4(fours, bytes_ + offset(row, col));
  }

 private:
  static_assert(kCols == 64);

  __device__ static uint32_t offset(uint32_t row, uint32_t col) {
    const uint32_t plain = (row * kCols + col) * bytes_of(kType);
    if constexpr (kByLdmatrix) {  // eight rows of 16 bytes a cycle
      return plain ^ ((kRowStep == 1 ? row / 2 % 4 : row / kRowStep % 8) * kVectorBytes);
    } else if constexpr (is_fp8(kType)) {  // four rows of 32 bytes a cycle
      return plain ^ ((kRowStep == 1 ? row / 2 % 2 : row / kRowStep % 4) * 32);
    } else {  // two rows a cycle: 64 bytes of 16-bit values, or every other 16 bytes of float32
      return plain ^ (row / kRowStep % 2 * (kType == DType::f32 ? 16 : 64));
    }
  }

  alignas(kVectorBytes) uint8_t bytes_[kRows * kCols * bytes_of(kType)];
};

// One thread's share of loading tiles from a band of rows: the same 16 bytes of every few rows.
// What lies beyond the matrix becomes zeros.
template <typename Tile, int kThreads>
class TileLoader {
 public:
  __device__ TileLoader(const Matrix& matrix, uint32_t first_row)
      : matrix_(matrix),
        first_row_(first_row),
        rows_left_(static_cast<int>(matrix.rows - first_row - top())),
        source_(matrix.row_data(first_row + top()) + col() * kElementBytes) {}

  // Whole vectors of aligned rows go by cp.async, and arrive later. Any others are gathered.
  __device__ void load(Tile& tile, uint32_t k, bool has_aligned_rows) const {
    if (has_aligned_rows && k + Tile::kCols <= matrix_.cols) {
      start_copies(tile, k);
    } else {
      gather(tile, k);
    }
  }

 private:
  static constexpr int kElementBytes = bytes_of(Tile::kType);
  static constexpr int kVectorCols = kVectorBytes / kElementBytes;
  static constexpr int kRowVectors = Tile::kCols / kVectorCols;
  static constexpr int kRowsAtOnce = kThreads / kRowVectors;

  __device__ static uint32_t top() { return threadIdx.x / kRowVectors; }
  __device__ static uint32_t col() { return threadIdx.x % kRowVectors * kVectorCols; }

  __device__ void start_copies(Tile& tile, uint32_t k) const {
    const uint8_t* source = source_ + uint64_t{k} * kElementBytes;
#pragma unroll
    for (int row = 0; row < Tile::kRows; row += kRowsAtOnce) {
      ptx::cp_async(tile.at(top() + row, col()), source, row < rows_left_);
      source += kRowsAtOnce * matrix_.row_stride * kElementBytes;
    }
  }

  __device__ void gather(Tile& tile, uint32_t k) const {
    using Vector = gpu::Packet<Tile::kType, kVectorCols>;
    const int cols_left = matrix_.cols - k - col();
#pragma unroll 1
    for (int row = 0; row < Tile::kRows; row += kRowsAtOnce) {
      *reinterpret_cast<Vector*>(tile.at(top() + row, col())) = Vector::load(
          matrix_, first_row_ + top() + row, k + col(), row < rows_left_ ? cols_left : 0);
    }
  }

  Matrix matrix_;
  uint32_t first_row_;
  int rows_left_;
  const uint8_t* source_;
};

}  // namespace mirgemm::portable
