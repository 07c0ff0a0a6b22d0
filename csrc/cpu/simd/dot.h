// fp8_mm for a few rows of x, where the time goes into reading w.
//
// x is decoded once. Each thread then takes a range of w's rows, and runs along a few of them at a
// time, decoding in registers and keeping one vector of sums for each row of x. What cannot be
// streamed like that (a ragged end, strided rows, scales that change within a step) goes through a
// small float buffer into the same loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "core/math.h"
#include "core/operand.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::dot {

inline constexpr int kMaxXRows = 4;
inline constexpr int kMaxWRows = 4;
// Columns of y in one epilogue. Their rows of w stay in cache for further rows of x.
inline constexpr int64_t kBlockCols = 32;
// Sums start afresh this often along K, which bounds their rounding error.
inline constexpr int64_t kMaxRunCols = 4096;
inline constexpr int64_t kBufferCols = 256;
// To decode a vector of w, and for each row of x that meets it.
inline constexpr double kDecodeCycles = 2;
inline constexpr double kMultiplyCycles = 0.5;

// Rows of x as floats, padded with zeros to a whole step.
struct FloatRows {
  const float* data = nullptr;
  int64_t stride = 0;
};

// The dot products of kXRows rows of x with kWRows rows of w. A row of w past the last repeats it.
template <int kXRows>
class Tile {
 public:
  // Sums fill at most half the registers; decoding needs the rest.
  static constexpr int kWRows = kXRows * kMaxWRows <= kRegisters / 2 ? kMaxWRows : kMaxWRows / 2;

  Tile(FloatRows x, const Operand& w, int64_t first_w_row)
      : x_(x), w_(&w), first_w_row_(first_w_row) {}

  // Adds the first `cols` columns straight from w's memory.
  template <DType kType>
  void add_streamed(int64_t cols) {
    const ScaleGrid& scale = w_->scale;
    Pointers rows{};
    Pointers next_rows{};
    std::array<int64_t, kWRows> grid_rows{};
    for (int n = 0; n < kWRows; ++n) {
      rows[n] = w_->values.row_data(w_row(n));
      next_rows[n] = w_->values.row_data(w_row(n + kWRows));
      grid_rows[n] = static_cast<int32_t>(w_row(n)) / scale.block_rows;
    }
    for (int64_t col = 0, grid_col = 0; col < cols; ++grid_col) {
      Factors factors{};
      for (int n = 0; n < kWRows; ++n) factors[n] = scale.cell(grid_rows[n], grid_col);
      const Interval cell = Interval{.end = cols}.piece(col, scale.block_cols);
      for (; col < cell.end; col = cell.piece(col, kMaxRunCols).end) {
        add_run<kType>(x_.data, rows, next_rows, cell.piece(col, kMaxRunCols), factors);
      }
    }
  }

  void add_buffered(Interval cols) {
    alignas(kCacheLineBytes) std::array<std::array<float, kBufferCols>, kWRows> buffer;
    Pointers rows{};
    Factors ones{};
    ones.fill(1.0F);
    for (int64_t col = cols.begin; col < cols.end; col += kBufferCols) {
      const Interval run = cols.piece(col, kBufferCols);
      for (int n = 0; n < kWRows; ++n) {
        decode_row(*w_, w_row(n), run, buffer[n].data());
        rows[n] = reinterpret_cast<const uint8_t*>(buffer[n].data());
      }
      add_run<DType::f32>(x_.data + col, rows, rows, {.end = run.size()}, ones);
    }
  }

  [[nodiscard]] float sum(int m, int n) const { return sum_of_lanes(totals_[n][m]); }

 private:
  using Pointers = std::array<const uint8_t*, kWRows>;
  using Factors = std::array<float, kWRows>;
  using Sums = std::array<std::array<Floats, kXRows>, kWRows>;

  [[nodiscard]] int64_t w_row(int n) const {
    return std::min(first_w_row_ + n, w_->values.rows - 1);
  }

  // Hardware prefetchers start over at every page, which is about every row, so the rows of the
  // next tile are asked for here.
  template <DType kType>
  MIRGEMM_INLINE void add_run(const float* x, const Pointers& rows, const Pointers& next_rows,
                              Interval cols, const Factors& factors) {
    Sums sums{};
    for (int64_t col = cols.begin; col < cols.end; col += kStep) {
      MIRGEMM_UNROLL
      for (int n = 0; n < kWRows; ++n) {
        if constexpr (is_fp8(kType)) prefetch(next_rows[n] + col);
        const Step weights = load_raw<kType>(rows[n] + (col * bytes_of(kType)));
        MIRGEMM_UNROLL
        for (int m = 0; m < kXRows; ++m) {
          const Step inputs = load_step(x + (m * x_.stride) + col);
          sums[n][m] = multiply_add(weights.low, inputs.low, sums[n][m]);
          sums[n][m] = multiply_add(weights.high, inputs.high, sums[n][m]);
        }
      }
    }
    MIRGEMM_UNROLL
    for (int n = 0; n < kWRows; ++n) {
      MIRGEMM_UNROLL
      for (int m = 0; m < kXRows; ++m) {
        totals_[n][m] =
            multiply_add(sums[n][m] * kRawUnit<kType>, splat(factors[n]), totals_[n][m]);
      }
    }
  }

  Sums totals_{};
  FloatRows x_;
  const Operand* w_;
  int64_t first_w_row_;
};

// How many of the leading columns of w can be decoded in registers.
inline int64_t streamed_cols(const Operand& w) {
  return w.values.col_stride == 1 && w.scale.holds_for(kStep) ? w.values.cols / kStep * kStep : 0;
}

// Computes y[rows, cols], for at most kXRows rows and kBlockCols columns.
template <int kXRows>
void multiply_block(FloatRows x, const Operand& w, Interval rows, Interval cols,
                    const Epilogue<kBlockCols>& epilogue) {
  if constexpr (kXRows > 1) {
    if (rows.size() < kXRows) {
      multiply_block<kXRows - 1>(x, w, rows, cols, epilogue);
      return;
    }
  }
  constexpr int kWRows = Tile<kXRows>::kWRows;
  const FloatRows x_rows{.data = x.data + (rows.begin * x.stride), .stride = x.stride};
  const int64_t streamed = streamed_cols(w);
  std::array<std::array<float, kBlockCols>, kXRows> sums{};
  for (int64_t col = 0; col < cols.size(); col += kWRows) {
    Tile<kXRows> tile(x_rows, w, cols.begin + col);
    if (streamed > 0 && w.values.dtype == DType::e4m3)
      tile.template add_streamed<DType::e4m3>(streamed);
    if (streamed > 0 && w.values.dtype == DType::e5m2)
      tile.template add_streamed<DType::e5m2>(streamed);
    tile.add_buffered({.begin = streamed, .end = w.values.cols});
    for (int m = 0; m < kXRows; ++m) {
      for (int n = 0; n < kWRows; ++n) sums[m][col + n] = tile.sum(m, n);
    }
  }
  for (int m = 0; m < kXRows; ++m) epilogue.write_row(rows.begin + m, sums[m].data());
}

inline FloatRows decode_x(const Problem& problem, Runtime& runtime) {
  // The extra line keeps rows whose length is a power of two out of each other's cache sets.
  const int64_t stride = round_up(problem.k(), kStep) + (kCacheLineBytes / int64_t{sizeof(float)});
  auto* data = static_cast<float*>(runtime.scratch(problem.m() * stride * int64_t{sizeof(float)}));
  const Operand x = loop_operand(problem.x);
  for (int64_t row = 0; row < problem.m() && problem.k() > 0; ++row) {
    decode_row(x, row, {.end = problem.k()}, data + (row * stride));
  }
  return {.data = data, .stride = stride};
}

inline void multiply(const Problem& problem, Runtime& runtime) {
  const FloatRows x = decode_x(problem, runtime);
  const Operand w = loop_operand(problem.w);
  const Interval all_rows{.end = problem.m()};
  const Interval all_cols{.end = problem.n()};
  const double cycles = static_cast<double>(problem.n() * problem.k()) / kLanes *
                        (kDecodeCycles + (kMultiplyCycles * static_cast<double>(problem.m())));
  const auto multiply_blocks = [&](int64_t /*worker*/, Interval blocks) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Interval cols = all_cols.piece(block * kBlockCols, kBlockCols);
      const Epilogue<kBlockCols> epilogue(problem, cols);
      for (int64_t row = 0; row < problem.m(); row += kMaxXRows) {
        multiply_block<kMaxXRows>(x, w, all_rows.piece(row, kMaxXRows), cols, epilogue);
      }
    }
  };
  share_out(runtime, workers_for(cycles, runtime), ceil_div(problem.n(), kBlockCols),
            multiply_blocks);
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::dot
MIRGEMM_TARGET_END
