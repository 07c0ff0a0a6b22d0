// How many products a call has, and how tall they are.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/math.h"
#include "core/problem.h"
#include "cpu/experts.h"

namespace mirgemm::cpu {

struct Workload {
  int64_t products = 0;  // none of them without rows
  int64_t rows = 0;      // of all together
  int64_t tallest = 0;

  [[nodiscard]] int64_t mean_rows() const { return ceil_div(rows, products); }

  // This reads the offsets, which the planner never sees.
  static Workload of(const Problem& problem) {
    if (!problem.routing.exists()) {
      return {.products = problem.batches,
              .rows = problem.batches * problem.m(),
              .tallest = problem.m()};
    }
    Workload workload{.rows = routed_rows(problem.routing)};
    for (int64_t expert = 0; expert < problem.routing.experts; ++expert) {
      const int64_t height = rows_of(problem.routing, expert).size();
      workload.products += height > 0 ? 1 : 0;
      workload.tallest = std::max(workload.tallest, height);
    }
    return workload;
  }
};

}  // namespace mirgemm::cpu
