#include "portable/family.h"

#include "config/cost.h"
#include "cuda/cost.h"
#include "cuda/family.h"
#include "cuda/launch.h"
#include "portable/layout.h"
#include "portable/params.h"

namespace mirgemm::portable {
namespace {

constexpr bool kWithCuda = MIRGEMM_WITH_CUDA != 0;

MIRGEMM_FITTED(kPortableLaunchCycles, 8000);
MIRGEMM_FITTED(kMmaWideStepCycles, 2500);
MIRGEMM_FITTED(kMmaStepCycles, 2300);
MIRGEMM_FITTED(kMmaEpilogueCycles, 3000);
MIRGEMM_FITTED(kStreamStepCycles, 215);
MIRGEMM_FITTED(kStreamEpilogueCycles, 600);
MIRGEMM_FITTED(kFmaStepCycles, 1500);
MIRGEMM_FITTED(kFmaEpilogueCycles, 3000);

gpu::TileCost tile_cost(const Kernel& kernel, const DeviceInfo& device) {
  const auto cost = [&](double step_cycles, double epilogue_cycles) {
    return gpu::TileCost{.launch_cycles = kPortableLaunchCycles,
                         .step_cycles = step_cycles,
                         .epilogue_cycles = epilogue_cycles,
                         .between_waves_cycles = epilogue_cycles,
                         .wave_tiles = device.processors};
  };
  if (kernel.family == Family::portable_fma) return cost(kFmaStepCycles, kFmaEpilogueCycles);
  if (kernel.family == Family::portable_stream) {
    return cost(kStreamStepCycles, kStreamEpilogueCycles);
  }
  const bool is_wide = kernel.scaling == Scaling::epilogue;
  return cost(is_wide ? kMmaWideStepCycles : kMmaStepCycles, kMmaEpilogueCycles);
}

const char* mma_obstacle(const Kernel& kernel, const Problem& problem) {
  if (const char* reason = gpu::tensor_core_obstacle(kernel, problem, problem.x.values.dtype)) {
    return reason;
  }
  if (kernel.family == Family::portable_mma) {
    return problem.scales_hold_for(kChunkK) ? nullptr : "block widths must be multiples of 32";
  }
  if (!problem.w.has_aligned_rows()) {
    return "vector loads need the rows of w dense and aligned to 16 bytes";
  }
  if (!problem.scales_hold_for(kernel.tile.k)) return "block widths must be multiples of 128";
  return problem.accum == Accum::invariant ? kNotInvariant : nullptr;
}

class PortableBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<Candidate> candidates(int kernel_id) const override {
    const Kernel& kernel = kKernels.at(kernel_id);
    if (!kernel.is_cuda() || kernel.is_hopper()) return {};
    return {{.backend = this, .kernel_id = kernel_id}};
  }

  [[nodiscard]] Resources resources(const Candidate& candidate) const override {
    const Kernel& kernel = candidate.kernel();
    return {.threads = kernel.warps * kWarpThreads,
            .stages = kernel.stages,
            .shared_bytes = shared_bytes(kernel),
            .registers = sm90_registers(kernel)};
  }

  [[nodiscard]] const char* obstacle(const Candidate& candidate, const Problem& problem,
                                     const DeviceInfo& device) const override {
    const Kernel& kernel = candidate.kernel();
    if (problem.weights > 1) return kOneWeight;
    if (kernel.uses_tensor_cores()) {
      if (const char* reason = mma_obstacle(kernel, problem)) return reason;
    }
    if (shared_bytes(kernel) > device.shared_bytes_per_block) return "needs more shared memory";
    return nullptr;
  }

  [[nodiscard]] Plan lay_out(const Candidate& candidate, const Problem& problem,
                             const DeviceInfo& device) const override {
    Plan plan = gpu::cover_with_tiles(candidate, problem);
    gpu::estimate(plan, tile_cost(candidate.kernel(), device), problem, device);
    return plan;
  }

  void launch(const Problem& problem, const Plan& plan, Runtime& runtime) const override {
    if constexpr (kWithCuda) {
      const Params params(problem, plan);
      gpu::launch(plan, runtime, &params, /*starts_early=*/false);
    }
  }
};

}  // namespace

const Backend& backend() {
  static const PortableBackend instance;
  return instance;
}

}  // namespace mirgemm::portable
