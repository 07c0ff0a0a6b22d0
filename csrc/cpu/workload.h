// How many products a call has, and how tall they are.
#pragma once

#include <algorithm>
#include <cmath>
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

  // What the planner can know, which never sees offsets. It takes rows to be routed at random.
  static Workload expected(const Problem& problem) {
    const int64_t m = problem.m();
    if (!problem.routing.exists()) {
      return {.products = problem.batches, .rows = problem.batches * m, .tallest = m};
    }
    const auto experts = static_cast<double>(problem.routing.experts);
    const double idle_share = std::pow(1 - (1 / experts), static_cast<double>(m));
    const int64_t busy = std::llround(experts * (1 - idle_share));
    return {.products = busy, .rows = m, .tallest = ceil_div(m, busy)};
  }

  static Workload actual(const Problem& problem) {
    if (!problem.routing.exists()) return expected(problem);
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
