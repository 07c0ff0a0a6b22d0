// Views of the caller's memory. They own nothing, and all their strides count elements.
#pragma once

#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "core/scalar.h"

namespace mirgemm {

// What 16-byte loads, cp.async and TMA ask of a base address and of a pitch.
inline constexpr int kVectorBytes = 16;

// For planning without data: an address that is aligned as `offset` is.
inline const void* stand_in_address(uint64_t offset) {
  alignas(kVectorBytes) static constexpr std::array<uint8_t, kVectorBytes> kStorage{};
  return &kStorage.at(offset % kVectorBytes);
}

// Both sizes are below 2^31; offsets need 64 bits.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  static constexpr Matrix dense(const void* data, DType dtype, int64_t rows, int64_t cols) {
    return {.data = data,
            .dtype = dtype,
            .rows = rows,
            .cols = cols,
            .row_stride = cols,
            .col_stride = 1};
  }

  [[nodiscard]] MIRGEMM_HD int64_t pitch_bytes() const { return row_stride * bytes_of(dtype); }

  [[nodiscard]] MIRGEMM_HD const uint8_t* row_data(int64_t row) const {
    return static_cast<const uint8_t*>(data) + (row * pitch_bytes());
  }

  [[nodiscard]] MIRGEMM_HD float at(int64_t row, int64_t col) const {
    return load_float(data, dtype, (row * row_stride) + (col * col_stride));
  }

  [[nodiscard]] MIRGEMM_HD Matrix transposed() const {
    return {.data = data,
            .dtype = dtype,
            .rows = cols,
            .cols = rows,
            .row_stride = col_stride,
            .col_stride = row_stride};
  }

  [[nodiscard]] MIRGEMM_HD bool has_rows_on(int boundary_bytes) const {
    return is_aligned(data, boundary_bytes) && pitch_bytes() % boundary_bytes == 0;
  }

  // Rows are dense, do not overlap, and each starts on a vector boundary.
  [[nodiscard]] MIRGEMM_HD bool has_aligned_rows() const {
    return col_stride == 1 && row_stride >= cols && has_rows_on(kVectorBytes);
  }

  [[nodiscard]] MIRGEMM_HD bool has_aligned_cols() const { return transposed().has_aligned_rows(); }

  bool operator==(const Matrix&) const = default;
};

// A block size that spans its whole dimension.
inline constexpr int32_t kWhole = INT32_MAX;

// Every scale form is a grid of scales, each covering a block of the matrix: a tensor scale has
// kWhole x kWhole blocks, and a row scale 1 x kWhole. A block as wide as the matrix is always
// given as kWhole. A grid without data stands for 1.
struct ScaleGrid {
  const void* data = nullptr;
  DType dtype = DType::f32;
  bool divides = false;
  int32_t block_rows = kWhole;
  int32_t block_cols = kWhole;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  int64_t expert_stride = 0;  // from one expert's grid to the next one's; 0 if they share it

  [[nodiscard]] MIRGEMM_HD bool varies_along_k() const { return block_cols != kWhole; }

  // The scale does not change within an aligned run of `width` columns.
  [[nodiscard]] MIRGEMM_HD bool holds_for(int width) const {
    return !varies_along_k() || block_cols % width == 0;
  }

  // What to multiply by.
  [[nodiscard]] MIRGEMM_HD float at_block(int64_t grid_row, int64_t grid_col) const {
    if (data == nullptr) return 1.0F;
    const float value = load_float(data, dtype, (grid_row * row_stride) + (grid_col * col_stride));
    return divides ? 1.0F / value : value;
  }

  // The same for the block that holds the matrix element at (row, col).
  [[nodiscard]] MIRGEMM_HD float at(uint32_t row, uint32_t col) const {
    return at_block(row / block_rows, col / block_cols);
  }

  // A scale that varies along K must be applied inside the K loop; any other can wait for the
  // epilogue. Of these two parts one is the grid itself, and the other stands for 1.
  [[nodiscard]] MIRGEMM_HD ScaleGrid loop_part() const {
    return varies_along_k() ? *this : ScaleGrid{};
  }
  [[nodiscard]] MIRGEMM_HD ScaleGrid epilogue_part() const {
    return varies_along_k() ? ScaleGrid{} : *this;
  }

  bool operator==(const ScaleGrid&) const = default;
};

// values x scale
struct Operand {
  Matrix values;
  ScaleGrid scale{};
  int64_t batch_stride = 0;  // to the next product's or expert's values; 0 if they share them

  [[nodiscard]] MIRGEMM_HD int64_t batch_bytes() const {
    return batch_stride * bytes_of(values.dtype);
  }

  [[nodiscard]] MIRGEMM_HD Matrix values_of(int64_t batch) const {
    Matrix matrix = values;
    matrix.data = static_cast<const uint8_t*>(values.data) + (batch * batch_bytes());
    return matrix;
  }

  // As Matrix's, but in every batch.
  [[nodiscard]] MIRGEMM_HD bool has_aligned_rows() const {
    return values.has_aligned_rows() && batch_bytes() % kVectorBytes == 0;
  }
  [[nodiscard]] MIRGEMM_HD bool has_aligned_cols() const {
    return values.has_aligned_cols() && batch_bytes() % kVectorBytes == 0;
  }

  bool operator==(const Operand&) const = default;
};

// One value for each output column. A bias without data stands for 0.
struct Bias {
  const void* data = nullptr;
  DType dtype = DType::f32;
  int64_t stride = 0;
  int64_t expert_stride = 0;

  [[nodiscard]] MIRGEMM_HD float at(int64_t col) const {
    return data == nullptr ? 0.0F : load_float(data, dtype, col * stride);
  }

  bool operator==(const Bias&) const = default;
};

// A contiguous float result that starts on a vector boundary.
struct Output {
  void* data = nullptr;
  DType dtype = DType::bf16;

  bool operator==(const Output&) const = default;
};

}  // namespace mirgemm
