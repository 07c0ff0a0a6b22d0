#include "plan/planner.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace mirgemm::plan {

bool sum_alike(const Kernel& a, const Kernel& b) {
  return a.family == b.family && a.scaling == b.scaling && a.grain == b.grain && a.isa == b.isa;
}

bool quantizes_first(const Problem& problem, const Plan& plan) {
  return problem.x_source.mode != ActQuant::none && !plan.candidate.kernel().quantizes();
}

bool widens_first(const Problem& problem, const Plan& plan) {
  const Kernel& kernel = plan.candidate.kernel();
  return kernel.uses_tensor_cores() && !kernel.quantizes() && kernel.x != problem.x.values.dtype;
}

const char* obstacle(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = candidate.kernel();
  if (device.is_cuda ? kernel.is_cpu() : kernel.is_cuda()) return "runs on another kind of device";
  return candidate.backend->obstacle(candidate, problem, device);
}

std::optional<Plan> find(const Problem& problem, const DeviceInfo& device,
                         const Shortlist& shortlist) {
  const bool is_forced = !shortlist.pattern().empty();
  std::optional<Plan> best;
  for (const Candidate& candidate : shortlist.candidates()) {
    if (!is_forced && !candidate.backend->suits(candidate, device)) continue;
    if (obstacle(candidate, problem, device) != nullptr) continue;
    if (best && problem.accum == Accum::invariant &&
        !sum_alike(candidate.kernel(), best->candidate.kernel())) {
      continue;
    }
    const Plan plan = candidate.backend->lay_out(candidate, problem, device);
    if (!best || plan.cycles < best->cycles) best = plan;
  }
  return best;
}

Plan choose(const Problem& problem, const DeviceInfo& device, const Shortlist& shortlist) {
  if (const std::optional<Plan> plan = find(problem, device, shortlist)) return *plan;
  const auto& candidates = shortlist.candidates();
  throw std::runtime_error("mirgemm: no kernel that matches \"" + shortlist.pattern() +
                           "\" can run this call: " +
                           (candidates.empty() ? "no kernel has such a name"
                                               : obstacle(candidates.back(), problem, device)));
}

CpuIsa choose_isa(const DeviceInfo& device, const Shortlist& shortlist) {
  if (shortlist.pattern().empty()) return device.isa;
  std::optional<CpuIsa> widest;
  for (const Candidate& candidate : shortlist.candidates()) {
    const Kernel& kernel = candidate.kernel();
    if (kernel.is_cpu() && kernel.isa <= device.isa) {
      widest = std::max(widest.value_or(kernel.isa), kernel.isa);
    }
  }
  return widest.value_or(device.isa);
}

}  // namespace mirgemm::plan
