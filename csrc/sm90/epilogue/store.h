// How a Hopper kernel's results reach y. Plain C++, so that the launch and `explain` share the
// choice.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "sm90/layout.h"

namespace mirgemm::sm90 {

// By TMA, or else the reason why the threads store them.
enum class Store : uint8_t { tma, split_k, routed_rows, narrow_tile, wide_values, unaligned_rows };

inline Store choose_store(const Problem& problem, const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.swaps_ab()) {
    if (candidate.split_k > 1) return Store::split_k;
    if (kernel.is_grouped()) return Store::routed_rows;
    if (!layout_of(candidate).epilogue.has_tma_store) return Store::narrow_tile;
    if (problem.y.dtype == DType::f32) return Store::wide_values;
  }
  if (kernel.out_cols() * bytes_of(problem.y.dtype) < kSwizzleBytes) return Store::narrow_tile;
  return problem.y_matrix().has_aligned_rows() ? Store::tma : Store::unaligned_rows;
}

}  // namespace mirgemm::sm90
