// The length of a call on the CPU, whose kernels both share their work evenly among threads.
#include <cstdint>

#include "core/device.h"
#include "core/math.h"
#include "core/problem.h"
#include "plan/cost.h"
#include "plan/kernel.h"

namespace mirgemm::plan {
namespace {

// Cycles for one vector of w.
constexpr double kStreamCycles = 1.7;     // decoded in registers
constexpr double kBufferCycles = 6;       // decoded through a buffer
constexpr double kGatherCycles = 30;      // collected from a strided row
constexpr double kPackCycles = 7;         // decoded and transposed into a panel
constexpr double kMultiplyCycles = 0.55;  // multiplied by one row of x

// The dot kernel decodes w again for every so many rows of x.
constexpr int64_t kDotRows = 4;

int lanes_of(CpuIsa isa) {
  if (isa == CpuIsa::avx512) return 16;
  return isa == CpuIsa::avx2 ? 8 : 4;
}

double dot_cycles(const Problem& problem, int lanes) {
  const Operand& w = problem.w;
  double decode = w.scale.holds_for(2 * lanes) ? kStreamCycles : kBufferCycles;
  if (w.values.col_stride != 1) decode = kGatherCycles;
  return (decode * static_cast<double>(ceil_div(problem.m(), kDotRows))) +
         (kMultiplyCycles * static_cast<double>(problem.m()));
}

double panel_cycles(const Problem& problem) {
  const bool dense = problem.w.values.col_stride == 1 || problem.w.values.row_stride == 1;
  return kPackCycles + (dense ? 0 : kGatherCycles) +
         (kMultiplyCycles * static_cast<double>(problem.m()));
}

}  // namespace

double cpu_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  const int lanes = lanes_of(kernel.isa);
  // The extra column stands for the epilogue, and keeps the ranking when K is 0.
  const double vectors = static_cast<double>(problem.n() * (problem.k() + 1)) / lanes;
  const double each =
      kernel.family == Family::cpu_dot ? dot_cycles(problem, lanes) : panel_cycles(problem);
  return vectors * each / device.processors;
}

}  // namespace mirgemm::plan
