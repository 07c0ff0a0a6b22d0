// What the parts of a GPU kernel cost, in the cycles of gpu_cost.cpp.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"
#include "plan/candidate.h"

namespace mirgemm::plan {

constexpr double real(int64_t value) { return static_cast<double>(value); }

// The larger of two times that overlap, and a little more when they are close.
inline double overlapped(double a, double b) {
  const auto fourth_power = [](double value) { return value * value * value * value; };
  return std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b)));
}

struct KernelCost {
  double k_step;    // of one tile, on one SM
  double epilogue;  // of one tile
  double launch;
};

KernelCost kernel_cost(const Candidate& candidate, const Problem& problem);

}  // namespace mirgemm::plan
