// One product of a batch, as a problem of its own.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace mirgemm::cpu {

inline Problem product_of(Problem problem, int64_t batch) {
  const int64_t y_bytes = problem.m() * problem.n() * bytes_of(problem.y.dtype);
  problem.x.values = problem.x.values_of(batch);
  problem.w.values = problem.w.values_of(batch);
  problem.y.data = static_cast<uint8_t*>(problem.y.data) + (batch * y_bytes);
  problem.batches = 1;
  return problem;
}

}  // namespace mirgemm::cpu
