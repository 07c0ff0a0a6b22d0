// Both CPU families take any call, and share their work evenly among threads.
#include "cpu/family.h"

#include <cmath>

#include "config/cost.h"
#include "cpu/cost.h"
#include "cpu/launch.h"

namespace mirgemm::cpu {
namespace {

Workload likely_workload(const Problem& problem) {
  if (!problem.routing.exists()) return Workload::of(problem);
  const int64_t experts = std::llround(likely_experts(problem));
  return {.products = experts, .rows = problem.m(), .tallest = ceil_div(problem.m(), experts)};
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<Candidate> candidates(int kernel_id) const override {
    if (!kKernels.at(kernel_id).is_cpu()) return {};
    return {{.backend = this, .kernel_id = kernel_id}};
  }

  [[nodiscard]] Resources resources(const Candidate& /*candidate*/) const override { return {}; }

  [[nodiscard]] const char* obstacle(const Candidate& candidate, const Problem& problem,
                                     const DeviceInfo& device) const override {
    const Kernel& kernel = candidate.kernel();
    if (kernel.isa > device.isa) return "the processor lacks this instruction set";
    if (problem.weights > 1) return kOneWeight;
    if (problem.accum == Accum::invariant && kernel.family == Family::cpu_dot) return kNotInvariant;
    return nullptr;
  }

  [[nodiscard]] Plan lay_out(const Candidate& candidate, const Problem& problem,
                             const DeviceInfo& device) const override {
    const Kernel& kernel = candidate.kernel();
    const auto cycles_of = kernel.family == Family::cpu_dot ? dot_cycles : panel_cycles;
    const double cycles = cycles_of(problem, likely_workload(problem), lanes_of(kernel.isa));
    return {.candidate = candidate, .cycles = cycles / device.processors};
  }

  void launch(const Problem& problem, const Plan& plan, Runtime& runtime) const override {
    multiply(problem, plan.candidate.kernel(), runtime);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace mirgemm::cpu
