// A product with few rows of x or of w, where the time goes into reading the other.
//
// Each thread takes blocks of y, and runs along a few rows of both operands at a time, decoding in
// registers and keeping one vector of sums for each pair. With an FP8 w, x is decoded beforehand.
// What cannot be streamed like that (a ragged end, strided rows, scales that change within a step)
// goes through a small float buffer into the same loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "core/math.h"
#include "core/operand.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "cpu/cost.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/summation.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/tasks.h"
#include "cpu/workers.h"
#include "cpu/workload.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::dot {

static_assert(kLanes == lanes_of(CpuIsa::MIRGEMM_ISA));

// A block of y has one epilogue. Its rows of w stay in cache for further rows of x.
inline constexpr int64_t kBlockRows = 64;
inline constexpr int64_t kBlockCols = 32;
// Sums start afresh this often along K, which bounds their rounding error.
template <DType kType>
inline constexpr int64_t kRunCols = kType == DType::f32 ? kShortRunTerms * kLanes : 4096;

// The dot products of kXRows rows of x with kWRows rows of w. A row of w past the last repeats it.
// x is float32 if w is FP8, and otherwise has the type of w.
template <int kXRows>
class Tile {
 public:
  // Sums fill at most half the registers; decoding needs the rest.
  static constexpr int kWRows = kXRows * kDotRows <= kRegisters / 2 ? kDotRows : kDotRows / 2;

  Tile(const Matrix& x, const Operand& w, int64_t first_x_row, int64_t first_w_row)
      : x_(&x), w_(&w), first_x_row_(first_x_row), first_w_row_(first_w_row) {}

  // Adds the first `cols` columns straight from the operands' memory.
  void add_streamed(int64_t cols) {
    switch (w_->values.dtype) {
      case DType::e4m3: add_streamed_as<DType::e4m3>(cols); break;
      case DType::e5m2: add_streamed_as<DType::e5m2>(cols); break;
      case DType::bf16: add_streamed_as<DType::bf16>(cols); break;
      case DType::f16: add_streamed_as<DType::f16>(cols); break;
      default: add_streamed_as<DType::f32>(cols); break;
    }
  }

  void add_buffered(Interval cols) {
    using Row = std::array<float, kRunCols<DType::f32>>;
    alignas(kCacheLineBytes) std::array<Row, kXRows> x_buffer;
    alignas(kCacheLineBytes) std::array<Row, kWRows> w_buffer;
    Rows rows{.x = reinterpret_cast<const uint8_t*>(x_buffer.data()), .x_pitch = sizeof(Row)};
    for (int n = 0; n < kWRows; ++n) rows.w[n] = reinterpret_cast<const uint8_t*>(&w_buffer[n]);
    for (int64_t col = cols.begin; col < cols.end; col += kRunCols<DType::f32>) {
      const Interval run = cols.piece(col, kRunCols<DType::f32>);
      for (int m = 0; m < kXRows; ++m) {
        decode_row({.values = *x_}, first_x_row_ + m, run, x_buffer[m].data());
      }
      for (int n = 0; n < kWRows; ++n) decode_row(*w_, w_row(n), run, w_buffer[n].data());
      add_run<DType::f32>(rows, {.end = run.size()}, {});
    }
  }

  [[nodiscard]] float sum(int m, int n) const { return sum_of_lanes(totals_[n][m]); }

 private:
  using Factors = std::array<float, kWRows>;
  using Sums = std::array<std::array<Floats, kXRows>, kWRows>;

  struct Rows {
    const uint8_t* x = nullptr;
    int64_t x_pitch = 0;
    std::array<const uint8_t*, kWRows> w{};
    std::array<const uint8_t*, kWRows> next_w{};  // of the next tile
  };

  [[nodiscard]] int64_t w_row(int n) const {
    return std::min(first_w_row_ + n, w_->values.rows - 1);
  }

  template <DType kType>
  void add_streamed_as(int64_t cols) {
    const ScaleGrid& scale = w_->scale;
    Rows rows{.x = x_->row_data(first_x_row_), .x_pitch = x_->pitch_bytes()};
    std::array<int64_t, kWRows> grid_rows{};
    for (int n = 0; n < kWRows; ++n) {
      rows.w[n] = w_->values.row_data(w_row(n));
      rows.next_w[n] = w_->values.row_data(w_row(n + kWRows));
      grid_rows[n] = static_cast<int32_t>(w_row(n)) / scale.block_rows;
    }
    for (int64_t col = 0, grid_col = 0; col < cols; ++grid_col) {
      Factors factors{};
      for (int n = 0; n < kWRows; ++n) factors[n] = scale.at_block(grid_rows[n], grid_col);
      const Interval cell = Interval{.end = cols}.piece(col, scale.block_cols);
      for (; col < cell.end; col = cell.piece(col, kRunCols<kType>).end) {
        add_run<kType>(rows, cell.piece(col, kRunCols<kType>), factors);
      }
    }
  }

  // Only an FP8 w has factors. Hardware prefetchers start over at every page, which is about every
  // row of it, so the rows of the next tile are asked for here.
  template <DType kType>
  MIRGEMM_INLINE void add_run(const Rows& rows, Interval cols, const Factors& factors) {
    constexpr DType kXType = is_fp8(kType) ? DType::f32 : kType;
    Sums sums{};
    for (int64_t col = cols.begin; col < cols.end; col += kStep) {
      MIRGEMM_UNROLL
      for (int n = 0; n < kWRows; ++n) {
        if constexpr (is_fp8(kType)) prefetch(rows.next_w[n] + col);
        const Step weights = load_raw<kType>(rows.w[n] + (col * bytes_of(kType)));
        MIRGEMM_UNROLL
        for (int m = 0; m < kXRows; ++m) {
          const Step inputs =
              load_raw<kXType>(rows.x + (m * rows.x_pitch) + (col * bytes_of(kXType)));
          sums[n][m] = multiply_add(weights.low, inputs.low, sums[n][m]);
          sums[n][m] = multiply_add(weights.high, inputs.high, sums[n][m]);
        }
      }
    }
    MIRGEMM_UNROLL
    for (int n = 0; n < kWRows; ++n) {
      MIRGEMM_UNROLL
      for (int m = 0; m < kXRows; ++m) {
        if constexpr (is_fp8(kType)) {
          totals_[n][m] =
              multiply_add(sums[n][m] * kRawUnit<kType>, splat(factors[n]), totals_[n][m]);
        } else {
          add_compensated(totals_[n][m], carries_[n][m], sums[n][m]);
        }
      }
    }
  }

  Sums totals_{};
  Sums carries_{};
  const Matrix* x_;
  const Operand* w_;
  int64_t first_x_row_;
  int64_t first_w_row_;
};

// How many of the leading columns can be decoded in registers.
inline int64_t streamed_cols(const Matrix& x, const Operand& w) {
  const bool streams = x.col_stride == 1 && w.values.col_stride == 1 && w.scale.holds_for(kStep);
  return streams ? w.values.cols / kStep * kStep : 0;
}

// Computes y[rows, cols], for at most kXRows rows and kBlockCols columns.
template <int kXRows>
void multiply_rows(const Matrix& x, const Operand& w, Interval rows, Interval cols,
                   const Epilogue<kBlockCols>& epilogue) {
  if constexpr (kXRows > 1) {
    if (rows.size() < kXRows) {
      multiply_rows<kXRows - 1>(x, w, rows, cols, epilogue);
      return;
    }
  }
  constexpr int kWRows = Tile<kXRows>::kWRows;
  const int64_t streamed = streamed_cols(x, w);
  std::array<std::array<float, kBlockCols>, kXRows> sums{};
  for (int64_t col = 0; col < cols.size(); col += kWRows) {
    Tile<kXRows> tile(x, w, rows.begin, cols.begin + col);
    if (streamed > 0) tile.add_streamed(streamed);
    tile.add_buffered({.begin = streamed, .end = w.values.cols});
    for (int m = 0; m < kXRows; ++m) {
      for (int n = 0; n < kWRows; ++n) sums[m][col + n] = tile.sum(m, n);
    }
  }
  for (int m = 0; m < kXRows; ++m) epilogue.write_row(rows.begin + m, sums[m].data());
}

inline void multiply_block(const Problem& problem, Interval rows, Interval cols) {
  const Operand w = loop_operand(problem.w);
  const Epilogue<kBlockCols> epilogue(problem, cols);
  for (int64_t row = rows.begin; row < rows.end; row += kDotRows) {
    multiply_rows<kDotRows>(problem.x.values, w, rows.piece(row, kDotRows), cols, epilogue);
  }
}

// x as floats, times any scale that cannot wait for the epilogue.
inline Operand decoded(const Operand& x, Runtime& runtime) {
  const int64_t rows = x.values.rows;
  const int64_t cols = x.values.cols;
  // The extra line keeps rows whose length is a power of two out of each other's cache sets.
  const int64_t stride = round_up(cols, kStep) + (kCacheLineBytes / int64_t{sizeof(float)});
  auto* data = static_cast<float*>(runtime.scratch(rows * stride * int64_t{sizeof(float)}));
  for (int64_t row = 0; row < rows && cols > 0; ++row) {
    decode_row(loop_operand(x), row, {.end = cols}, data + (row * stride));
  }
  return {
      .values = {.data = data, .rows = rows, .cols = cols, .row_stride = stride, .col_stride = 1},
      .scale = x.scale.epilogue_part()};
}

inline void multiply(const Problem& given, Runtime& runtime) {
  Problem problem = given;
  if (problem.has_fp8_weights()) problem.x = decoded(given.x, runtime);
  const Tasks blocks(problem, {.rows = kBlockRows, .cols = kBlockCols});
  const int64_t workers = workers_for(dot_cycles(problem, Workload::of(problem), kLanes), runtime);
  blocks.for_each(runtime, workers, [](int64_t /*worker*/, const Task& block) {
    multiply_block(block.product, block.rows, block.cols);
  });
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::dot
MIRGEMM_TARGET_END
