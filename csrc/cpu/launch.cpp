// Finds the processor's instruction set, and hands each call to the code compiled for it.
#include "cpu/launch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstring>

#include "cpu/experts.h"
#include "cpu/routines.h"

namespace mirgemm::cpu {
namespace {

#ifdef __x86_64__

// Older compilers' __builtin_cpu_supports does not know this feature.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

// The features are those that simd/target.h turns on. The builtin also checks that the operating
// system saves the wide registers.
CpuIsa detect_isa() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  if (!avx2) return CpuIsa::generic;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? CpuIsa::avx512 : CpuIsa::avx2;
}

const Routines& routines_for(CpuIsa isa) {
  if (isa == CpuIsa::avx512) return kAvx512Routines;
  return isa == CpuIsa::avx2 ? kAvx2Routines : kGenericRoutines;
}

#else

CpuIsa detect_isa() { return CpuIsa::generic; }

const Routines& routines_for(CpuIsa /*isa*/) { return kGenericRoutines; }

#endif

// Writes the zeros past the last expert, and returns the problem of the rows before them.
Problem without_unrouted_rows(Problem problem) {
  const int64_t rows = routed_rows(problem.routing);
  const int64_t row_bytes = problem.n() * bytes_of(problem.y.dtype);
  std::memset(static_cast<uint8_t*>(problem.y.data) + (rows * row_bytes), 0,
              (problem.m() - rows) * row_bytes);
  problem.x.values.rows = rows;
  return problem;
}

// Some rows of a routed x, with no routing. Unless they are the first, they must be one group.
QuantizeProblem part_of(QuantizeProblem problem, Interval rows) {
  const auto height = static_cast<int32_t>(rows.size());
  problem.x.data = problem.x.row_data(rows.begin);
  problem.x.rows = height;
  problem.groups.rows = problem.groups.matrix_rows = height;
  problem.groups.block_rows = std::min(problem.groups.block_rows, height);
  problem.q += rows.begin * problem.q_row_stride;
  problem.routing = {};
  return problem;
}

}  // namespace

CpuIsa best_isa() {
  static const CpuIsa isa = detect_isa();
  return isa;
}

void multiply(const Problem& problem, const Kernel& kernel, Runtime& runtime) {
  const Routines& routines = routines_for(kernel.isa);
  const auto routine = kernel.family == Family::cpu_dot ? routines.dot_mm : routines.panel_mm;
  const Problem routed = problem.routing.exists() ? without_unrouted_rows(problem) : problem;
  if (routed.m() > 0) routine(routed, runtime);
}

void quantize(const QuantizeProblem& problem, CpuIsa isa, Runtime& runtime) {
  const auto routine = routines_for(isa).quantize;
  const Routing& routing = problem.routing;
  if (!routing.exists()) return routine(problem, runtime);
  if (routed_rows(routing) == 0) return;
  if (problem.given.expert_stride == 0) {
    return routine(part_of(problem, {.end = routed_rows(routing)}), runtime);
  }
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    QuantizeProblem part = part_of(problem, rows_of(routing, expert));
    part.given = of_expert(problem.given, expert);
    if (part.x.rows > 0) routine(part, runtime);
  }
}

void dequantize(const DequantizeProblem& problem, CpuIsa isa, Runtime& runtime) {
  routines_for(isa).dequantize(problem, runtime);
}

}  // namespace mirgemm::cpu
