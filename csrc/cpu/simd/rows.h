// Reads and writes part of a row. Element types, strides and ragged ends are dealt with here, and
// nothing outside the given columns is touched.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "core/operand.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

inline constexpr int64_t kCacheLineBytes = 64;

// Into the second-level cache: rows a power of two apart would evict each other from the first.
MIRGEMM_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

MIRGEMM_INLINE void prefetch_row(const Matrix& matrix, int64_t row, Interval cols) {
  if (matrix.col_stride != 1 || row >= matrix.rows || cols.size() <= 0) return;
  const uint8_t* first = matrix.row_data(row) + (cols.begin * bytes_of(matrix.dtype));
  const int64_t bytes = cols.size() * bytes_of(matrix.dtype);
  for (int64_t byte = 0; byte < bytes; byte += kCacheLineBytes) prefetch(first + byte);
  prefetch(first + bytes - 1);
}

template <DType kType, typename Visit>
MIRGEMM_INLINE void read_steps_of(const Matrix& matrix, int64_t row, Interval cols,
                                  const Visit& visit) {
  constexpr int64_t kBytes = bytes_of(kType);
  const int64_t stride_bytes = matrix.col_stride * kBytes;
  const uint8_t* first = matrix.row_data(row) + (cols.begin * stride_bytes);
  int64_t done = 0;
  if (stride_bytes == kBytes) {
    for (; done + kStep <= cols.size(); done += kStep) {
      visit(done, load_values<kType>(first + (done * kBytes)), kStep);
    }
  }
  for (; done < cols.size(); done += kStep) {
    const int64_t count = std::min(kStep, cols.size() - done);
    std::array<uint8_t, kStep * kBytes> gathered{};
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&gathered[i * kBytes], first + ((done + i) * stride_bytes), kBytes);
    }
    visit(done, load_values<kType>(gathered.data()), count);
  }
}

// Calls visit(offset, step, count) for each step of `cols`, where `offset` counts from the first of
// them. The last step may hold fewer than kStep elements, and then zeros.
template <typename Visit>
MIRGEMM_INLINE void read_steps(const Matrix& matrix, int64_t row, Interval cols,
                               const Visit& visit) {
  switch (matrix.dtype) {
    case DType::e4m3: read_steps_of<DType::e4m3>(matrix, row, cols, visit); break;
    case DType::e5m2: read_steps_of<DType::e5m2>(matrix, row, cols, visit); break;
    case DType::bf16: read_steps_of<DType::bf16>(matrix, row, cols, visit); break;
    case DType::f16: read_steps_of<DType::f16>(matrix, row, cols, visit); break;
    default: read_steps_of<DType::f32>(matrix, row, cols, visit); break;
  }
}

// Writes the first `count` elements of a step at data[index].
template <DType kType>
MIRGEMM_INLINE void write_step_of(void* data, int64_t index, const Step& step, int64_t count) {
  constexpr int64_t kBytes = bytes_of(kType);
  uint8_t* to = static_cast<uint8_t*>(data) + (index * kBytes);
  if (count == kStep) {
    store_values<kType>(to, step);
  } else {
    std::array<uint8_t, kStep * kBytes> whole{};
    store_values<kType>(whole.data(), step);
    std::memcpy(to, whole.data(), count * kBytes);
  }
}

MIRGEMM_INLINE void write_step(Output y, int64_t index, const Step& step, int64_t count) {
  switch (y.dtype) {
    case DType::bf16: write_step_of<DType::bf16>(y.data, index, step, count); break;
    case DType::f16: write_step_of<DType::f16>(y.data, index, step, count); break;
    default: write_step_of<DType::f32>(y.data, index, step, count); break;
  }
}

// Multiplies values[0, cols.size()) by the scales of those columns.
inline void scale_row(const ScaleGrid& scale, int64_t row, Interval cols, float* values) {
  const int64_t grid_row = row / scale.block_rows;
  int64_t done = 0;
  for (int64_t grid_col = cols.begin / scale.block_cols; done < cols.size(); ++grid_col) {
    const float factor = scale.at_block(grid_row, grid_col);
    const int64_t end = std::min(cols.end, (grid_col + 1) * scale.block_cols) - cols.begin;
    for (; done + kLanes <= end; done += kLanes) {
      store(values + done, load<Floats>(values + done) * factor);
    }
    for (; done < end; ++done) values[done] *= factor;
  }
}

// Writes values x scale as floats, and zeros up to a whole step.
inline void decode_row(const Operand& operand, int64_t row, Interval cols, float* to) {
  read_steps(operand.values, row, cols, [to](int64_t offset, const Step& step, int64_t /*count*/) {
    store_step(to + offset, step);
  });
  if (operand.scale.data != nullptr) scale_row(operand.scale, row, cols, to);
}

// An operand as the K loop sees it: without a scale that waits for the epilogue.
inline Operand loop_operand(const Operand& operand) {
  return {.values = operand.values, .scale = operand.scale.loop_part()};
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
