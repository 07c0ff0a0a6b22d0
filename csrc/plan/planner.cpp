#include "plan/planner.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "plan/cost.h"
#include "portable/layout.h"
#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

bool matches(const Candidate& candidate, const std::string& pattern) {
  return pattern.empty() || fnmatch(pattern.c_str(), candidate.name().c_str(), 0) == 0;
}

const char* sm90_obstacle(const Kernel& kernel, const Problem& problem) {
  constexpr int64_t kTmaPitchLimit = int64_t{1} << 40;
  if (!problem.w.values.has_aligned_rows() || problem.w.values.pitch_bytes() >= kTmaPitchLimit) {
    return "TMA needs the rows of w dense and aligned to 16 bytes";
  }
  if (!problem.scales_hold_for(kernel.tile.k)) return "block widths must be multiples of 128";
  if (problem.w.scale.varies_along_k() && problem.w.scale.block_rows < problem.n() &&
      problem.w.scale.block_rows % sm90::Layout(kernel).segment_cols != 0) {
    return "the scale of w changes within a segment of the tile";
  }
  return nullptr;
}

const char* tensor_core_obstacle(const Kernel& kernel, const Problem& problem) {
  if (kernel.x != problem.x.values.dtype || kernel.w != problem.w.values.dtype) {
    return "compiled for other operand types";
  }
  if (problem.k() == 0) return "K is 0";
  if (kernel.scaling == Scaling::epilogue && problem.scales_vary_along_k()) {
    return "scales vary along K";
  }
  if (kernel.family == Family::sm90) return sm90_obstacle(kernel, problem);
  if (kernel.family == Family::portable_mma) {
    return problem.scales_hold_for(portable::kChunkK) ? nullptr
                                                      : "block widths must be multiples of 32";
  }
  if (!problem.w.values.has_aligned_rows()) {
    return "vector loads need the rows of w dense and aligned to 16 bytes";
  }
  return problem.scales_hold_for(kernel.tile.k) ? nullptr : "block widths must be multiples of 128";
}

// Such kernels differ in how they tile the output, and not in the bits that they give.
bool sum_alike(const Kernel& a, const Kernel& b) {
  return a.family == b.family && a.scaling == b.scaling && a.isa == b.isa;
}

}  // namespace

int shared_bytes(const Kernel& kernel) {
  switch (kernel.family) {
    case Family::sm90: return sm90::Layout(kernel).shared_bytes;
    case Family::portable_mma: return portable::mma_shared_bytes(kernel);
    case Family::portable_stream: return portable::stream_shared_bytes(kernel);
    default: return 0;
  }
}

const char* obstacle(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.is_cuda() != device.is_cuda) return "runs on another kind of device";
  if (kernel.isa > device.isa) return "the processor lacks this instruction set";
  if (kernel.family == Family::sm90 && !device.runs_sm90) {
    return "needs a Hopper GPU and a build for sm_90a";
  }
  if (kernel.uses_tensor_cores()) {
    if (const char* reason = tensor_core_obstacle(kernel, problem)) return reason;
  }
  if (shared_bytes(kernel) > device.shared_bytes_per_block) return "needs more shared memory";
  if (candidate.cluster > device.processors) return "needs more SMs";
  if (problem.accum == Accum::invariant &&
      (kernel.family == Family::portable_stream || kernel.family == Family::cpu_dot)) {
    return "invariant sums need a kernel that suits every M";
  }
  return nullptr;
}

Plan lay_out(const Candidate& candidate, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = candidate.kernel();
  Plan plan;
  plan.candidate = candidate;
  if (!kernel.is_cuda()) {
    plan.cycles = cpu_cycles(kernel, problem, device);
    return plan;
  }
  const int cluster = candidate.cluster;
  plan.schedule =
      TileSchedule::cover(problem.m(), problem.n(), kernel.tile.m * cluster, kernel.tile.n);
  plan.blocks = int64_t{plan.schedule.tiles_m} * plan.schedule.tiles_n * cluster;
  if (kernel.family == Family::sm90) {  // persistent
    plan.blocks = std::min<int64_t>(plan.blocks, device.processors - (device.processors % cluster));
  }
  plan.cycles = gpu_cycles(plan, problem, device);
  return plan;
}

Plan choose(const Problem& problem, const DeviceInfo& device, const std::string& pattern) {
  std::optional<Plan> best;
  const char* last_obstacle = "no kernel has such a name";
  for_each_candidate([&](const Candidate& candidate) {
    if (!matches(candidate, pattern)) return;
    if (const char* reason = obstacle(candidate, problem, device)) {
      last_obstacle = reason;
      return;
    }
    if (best && problem.accum == Accum::invariant &&
        !sum_alike(candidate.kernel(), best->candidate.kernel())) {
      return;
    }
    const Plan plan = lay_out(candidate, problem, device);
    if (!best || plan.cycles < best->cycles) best = plan;
  });
  if (!best) {
    throw std::runtime_error("mirgemm: no kernel that matches \"" + pattern +
                             "\" can run this call: " + last_obstacle);
  }
  return *best;
}

CpuIsa choose_isa(const DeviceInfo& device, const std::string& pattern) {
  if (pattern.empty()) return device.isa;
  std::optional<CpuIsa> widest;
  for_each_candidate([&](const Candidate& candidate) {
    const Kernel& kernel = candidate.kernel();
    if (!kernel.is_cuda() && kernel.isa <= device.isa && matches(candidate, pattern)) {
      widest = std::max(widest.value_or(kernel.isa), kernel.isa);
    }
  });
  return widest.value_or(device.isa);
}

}  // namespace mirgemm::plan
