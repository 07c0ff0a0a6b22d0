// Cuts the groups of a quantize or dequantize call into pieces of work.
#pragma once

#include <cstdint>

#include "core/quantization.h"
#include "core/runtime.h"
#include "cpu/workers.h"

namespace mirgemm::cpu {

// Elements that share a scale: a whole group, or one share of a group in row-major order.
struct Slice {
  // The slice's elements in one row.
  struct Run {
    int64_t row = 0;
    Interval cols;
    int64_t left = 0;  // elements in this run and all later ones
  };

  int64_t group = 0;
  int64_t part = 0;
  int32_t grid_row = 0;
  int32_t grid_col = 0;

  Interval cols;  // of the whole group
  int64_t first_row = 0;
  int64_t first_col = 0;
  int64_t elements = 0;

  [[nodiscard]] Run first_run() const {
    return {.row = first_row, .cols = cols.piece(first_col, elements), .left = elements};
  }

  [[nodiscard]] Run run_after(const Run& run) const {
    const int64_t left = run.left - run.cols.size();
    return {.row = run.row + 1, .cols = cols.piece(cols.begin, left), .left = left};
  }
};

class Slices {
 public:
  Slices(const Groups& groups, const Runtime& runtime)
      : groups_(groups),
        runtime_(&runtime),
        workers_(workers_for(kCyclesPerElement * groups.rows * groups.cols, runtime)),
        parts_(groups.count() < kWholeGroupsPerWorker * workers_ ? workers_ : 1) {}

  // Slices in each group. Some may be empty.
  [[nodiscard]] int64_t parts() const { return parts_; }

  // Calls visit(slice) for every slice, from several threads.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    // Split groups give each worker one part of every group, so ragged groups stay balanced.
    if (parts_ > 1) {
      runtime_->parallel_for(parts_,
                             [&](int64_t part) { walk({.end = groups_.count()}, part, visit); });
    } else {
      share_out(*runtime_, workers_, groups_.count(),
                [&](int64_t /*worker*/, Interval share) { walk(share, 0, visit); });
    }
  }

 private:
  static constexpr double kCyclesPerElement = 0.5;
  // With fewer groups than this, whole groups would leave workers idle for long.
  static constexpr int64_t kWholeGroupsPerWorker = 4;

  // Goes along the grid a row at a time, as a small group cannot afford divisions of its own.
  template <typename Visit>
  void walk(Interval share, int64_t part, const Visit& visit) const {
    const int32_t grid_cols = groups_.grid_cols();
    auto grid_row = static_cast<int32_t>(share.begin / grid_cols);
    auto grid_col = static_cast<int32_t>(share.begin % grid_cols);
    for (int64_t group = share.begin; group < share.end; ++grid_row, grid_col = 0) {
      const Groups::Span rows = groups_.rows_of(grid_row);
      for (; grid_col < grid_cols && group < share.end; ++grid_col, ++group) {
        const Groups::Span cols = groups_.cols_of(grid_col);
        Slice slice{.group = group,
                    .part = part,
                    .grid_row = grid_row,
                    .grid_col = grid_col,
                    .cols = {.begin = cols.first, .end = cols.first + cols.size},
                    .first_row = rows.first,
                    .first_col = cols.first,
                    .elements = int64_t{rows.size} * cols.size};
        if (parts_ > 1) {
          const Interval elements = share_of(slice.elements, part, parts_);
          slice.first_row += elements.begin / cols.size;
          slice.first_col += elements.begin % cols.size;
          slice.elements = elements.size();
        }
        visit(slice);
      }
    }
  }

  Groups groups_;
  const Runtime* runtime_;
  int64_t workers_;
  int64_t parts_;
};

}  // namespace mirgemm::cpu
