// The length of a call on the CPU, whose kernels both share their work evenly among threads.
#include <cmath>

#include "cpu/cost.h"
#include "plan/cost.h"

namespace mirgemm::plan {
namespace {

cpu::Workload likely_workload(const Problem& problem) {
  if (!problem.routing.exists()) return cpu::Workload::of(problem);
  const int64_t experts = std::llround(likely_experts(problem));
  return {.products = experts, .rows = problem.m(), .tallest = ceil_div(problem.m(), experts)};
}

}  // namespace

double cpu_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  const auto cycles = kernel.family == Family::cpu_dot ? cpu::dot_cycles : cpu::panel_cycles;
  return cycles(problem, likely_workload(problem), cpu::lanes_of(kernel.isa)) / device.processors;
}

}  // namespace mirgemm::plan
