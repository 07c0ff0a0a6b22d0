// The length of a call on the CPU, whose kernels both share their work evenly among threads.
#include "cpu/cost.h"
#include "plan/cost.h"

namespace mirgemm::plan {

double cpu_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  const auto cycles = kernel.family == Family::cpu_dot ? cpu::dot_cycles : cpu::panel_cycles;
  return cycles(problem, cpu::Workload::expected(problem), cpu::lanes_of(kernel.isa)) /
         device.processors;
}

}  // namespace mirgemm::plan
