// Decodes a panel of w into the order in which the panel kernel reads it.
//
// A panel is a row of slivers. A sliver holds kStep rows of w, transposed: one step of floats for
// each k. Rows past the panel's last are zero.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/math.h"
#include "core/operand.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::panel {

// A panel is at most 256 KiB, to stay in the second-level cache.
inline constexpr int64_t kPanelDepth = 256;
inline constexpr int64_t kMaxPanelRows = 256;

// Packing writes whole squares of floats.
constexpr int64_t sliver_floats(int64_t depth) { return kStep * round_up(depth, kLanes); }

// kRows rows of an operand, for one panel's range of K.
template <int64_t kRows>
struct alignas(kCacheLineBytes) Strip {
  // The extra line spreads the rows over the cache's sets.
  static constexpr int64_t kStride = kPanelDepth + (kCacheLineBytes / sizeof(float));

  [[nodiscard]] float* row(int64_t index) { return &values[index * kStride]; }
  [[nodiscard]] const float* row(int64_t index) const { return &values[index * kStride]; }

  std::array<float, kRows * kStride> values;
};

// Fills one half of a sliver, which starts at `to`.
inline void transpose_strip(const Strip<kLanes>& strip, int64_t depth, float* to) {
  for (int64_t k = 0; k < depth; k += kLanes) {
    Square square{};
    MIRGEMM_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(strip.row(i) + k);
    transpose(square);
    MIRGEMM_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + ((k + i) * kStep), square[i]);
  }
}

inline void pack_by_rows(const Operand& w, Interval rows, Interval ks, float* panel) {
  // A panel takes a few lines from each row, a pattern that hardware prefetchers do not follow.
  constexpr int64_t kPrefetchRows = 8;
  Strip<kLanes> strip;
  for (int64_t first = 0; first < round_up(rows.size(), kStep); first += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) {
      const int64_t row = rows.begin + first + i;
      if (row < rows.end) {
        prefetch_row(w.values, row + kPrefetchRows, ks);
        decode_row(w, row, ks, strip.row(i));
      } else {
        std::fill_n(strip.row(i), round_up(ks.size(), kLanes), 0.0F);
      }
    }
    float* sliver = panel + (first / kStep * sliver_floats(ks.size()));
    transpose_strip(strip, ks.size(), sliver + (first % kStep));
  }
}

inline Operand transposed(Operand operand) {
  operand.values = operand.values.transposed();
  std::swap(operand.scale.block_rows, operand.scale.block_cols);
  std::swap(operand.scale.row_stride, operand.scale.col_stride);
  return operand;
}

// A column-major w is in the slivers' order already.
inline void pack_by_cols(const Operand& w, Interval rows, Interval ks, float* panel) {
  constexpr int64_t kPrefetchCols = 8;
  const Operand columns = transposed(w);
  alignas(kCacheLineBytes) std::array<float, kMaxPanelRows> column{};
  for (int64_t k = 0; k < ks.size(); ++k) {
    prefetch_row(columns.values, ks.begin + k + kPrefetchCols, rows);
    decode_row(columns, ks.begin + k, rows, column.data());
    for (int64_t first = 0; first < rows.size(); first += kStep) {
      float* sliver = panel + (first / kStep * sliver_floats(ks.size()));
      store_step(sliver + (k * kStep), load_step(&column[first]));
    }
  }
}

inline void pack(const Operand& w, Interval rows, Interval ks, float* panel) {
  const bool column_major = w.values.row_stride == 1 && w.values.col_stride != 1;
  (column_major ? pack_by_cols : pack_by_rows)(w, rows, ks, panel);
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::panel
MIRGEMM_TARGET_END
