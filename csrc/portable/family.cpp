#include "portable/family.h"

#include <algorithm>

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

// These two are not measured: they are for GPUs whose tensor cores are slower than an H100's, and
// so set the pace. The first is the share of their peak that a kernel is taken to reach.
constexpr double kTensorCoreShare = 0.75;
constexpr double kFp8Speedup = 2;

// As on an H100, where the instructions around the tensor cores set the pace.
double fitted_step_cycles(const Kernel& kernel) {
  if (kernel.family == Family::portable_fma) return kFmaStepCycles;
  if (kernel.family == Family::portable_stream) return kStreamStepCycles;
  if (kernel.scaling == Scaling::epilogue) return kMmaWideStepCycles;
  // Converting inside every instruction is slower than converting once for all.
  constexpr Tile kFitted{.m = 128, .n = 128, .k = 64};
  const bool is_emulated = kernel.family == Family::portable_fp8;
  return kMmaStepCycles * (is_emulated ? 2 * flops_of(kernel.tile) / flops_of(kFitted) : 1);
}

double step_cycles(const Kernel& kernel, const DeviceInfo& device) {
  if (!kernel.uses_tensor_cores()) return fitted_step_cycles(kernel);
  const double tensor_cycles =
      flops_of(kernel.tile) / (kTensorCoreShare * device.tensor_flops_per_cycle());
  if (kernel.family == Family::portable_fp8 && device.has_fp8_mma()) {
    return tensor_cycles / kFp8Speedup;
  }
  return std::max(fitted_step_cycles(kernel), tensor_cycles);
}

gpu::TileCost tile_cost(const Kernel& kernel, const DeviceInfo& device) {
  double epilogue_cycles = kMmaEpilogueCycles;
  if (kernel.family == Family::portable_fma) epilogue_cycles = kFmaEpilogueCycles;
  if (kernel.family == Family::portable_stream) epilogue_cycles = kStreamEpilogueCycles;
  return {.launch_cycles = kPortableLaunchCycles,
          .step_cycles = step_cycles(kernel, device),
          .epilogue_cycles = epilogue_cycles,
          .between_waves_cycles = epilogue_cycles,
          .wave_tiles = device.processors};
}

const char* mma_obstacle(const Kernel& kernel, const Problem& problem) {
  if (const char* reason = gpu::tensor_core_obstacle(kernel, problem, problem.x.values.dtype)) {
    return reason;
  }
  if (has_stages(kernel)) {
    return problem.scales_hold_for(kChunkK) ? nullptr : "block widths must be multiples of 32";
  }
  if (!problem.w.has_aligned_rows()) {
    return "vector loads need the rows of w dense and aligned to 16 bytes";
  }
  if (!problem.scales_hold_for(kernel.tile.k)) return "block widths must be multiples of 128";
  return problem.accum == Accum::invariant ? kNotInvariant : nullptr;
}

const char* epilogue_obstacle(const Kernel& kernel, const Problem& problem) {
  // A kernel that does not fuse stands for the separate products, unless it has no chance.
  const bool is_rival = problem.is_fused() && kernel.uses_tensor_cores();
  if (!kernel.fuses()) return problem.weights == 1 || is_rival ? nullptr : kOneWeight;
  if (const char* reason = gpu::fusion_obstacle(kernel, problem)) return reason;
  // An expert block would pad them for its second product.
  const bool is_padded = problem.routing.exists() && !problem.y_matrix().has_aligned_rows();
  return is_padded ? "needs the rows of y aligned" : nullptr;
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
    if (kernel.family == Family::portable_fp8 && device.code_capability < kFirstFp8Capability) {
      return "needs a GPU and a build for sm_89 or later";
    }
    if (const char* reason = epilogue_obstacle(kernel, problem)) return reason;
    for (int index = 0; index < problem.weights && kernel.uses_tensor_cores(); ++index) {
      if (const char* reason = mma_obstacle(kernel, problem.only(index))) return reason;
    }
    if (shared_bytes(kernel) > device.shared_bytes_per_block) return "needs more shared memory";
    return nullptr;
  }

  [[nodiscard]] bool suits(const Candidate& candidate, const DeviceInfo& device) const override {
    return candidate.kernel().family != Family::portable_fp8 || device.has_fp8_mma();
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
