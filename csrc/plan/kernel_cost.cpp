#include "plan/kernel_cost.h"

#include <algorithm>

#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

// Cycles for 128 of K, by the columns of wgmma's result.
struct Pace {
  double fixed;
  double per_column;
};

Pace pace_of(const Kernel& kernel, const sm90::Layout& layout) {
  const bool is_scaled = kernel.scaling != Scaling::epilogue;
  const bool is_alone = layout.consumer_warps == sm90::kGroupWarps;
  // NOLINTBEGIN(modernize-use-designated-initializers): a table
  if (!layout.swaps_ab) {
    if (is_alone) return is_scaled ? Pace{80, 2.24} : Pace{76, 2.2};
    if (layout.orders_bursts) return {62, 4.2};
    if (is_scaled) return layout.rounds > 1 ? Pace{107, 4.2} : Pace{76, 4.2};
    if (kernel.pingpong) return {32, 4.03};
    return kernel.is_fast ? Pace{10, 4.15} : Pace{20, 4.2};
  }
  if (is_fp8(kernel.x)) {
    if (is_alone) return is_scaled ? Pace{187, 2.17} : Pace{205, 0.69};
    return {138, 3.0};
  }
  if (layout.warp_rows < sm90::kWarpRows) return is_scaled ? Pace{395, 0} : Pace{360, 0};
  if (is_alone) return is_scaled ? Pace{404, 2.66} : Pace{394, 0.8};
  const bool is_rounded = kernel.scaling == Scaling::operand;
  if (layout.consumer_warps == 2 * sm90::kGroupWarps) {
    if (is_rounded) return {1160, 3.3};
    return is_scaled ? Pace{593, 5.33} : Pace{504, 4.6};
  }
  if (is_rounded) return {1233, 6.8};
  return is_scaled ? Pace{923, 6.29} : Pace{659, 8.93};
  // NOLINTEND(modernize-use-designated-initializers)
}

// With two float operands, a step takes what the tensor cores or the loads from L2 need.
double float_step(const Kernel& kernel, const sm90::Layout& layout, const Problem& problem) {
  constexpr double kSplitting = 350;
  constexpr double kLoadedBytesPerCycle = 50;
  const double columns = layout.acc_cols * layout.consumer_warps;
  const int64_t rows =
      std::min<int64_t>(problem.m(), kernel.tile.m) + std::min<int64_t>(problem.n(), kernel.tile.n);
  return overlapped(kernel.bf16x3 ? kSplitting + (1.5 * columns) : 0.5 * columns,
                    real(rows * sm90::kSwizzleBytes) / kLoadedBytesPerCycle);
}

double float_epilogue(const Candidate& candidate, const sm90::Layout& layout,
                      const Problem& problem) {
  const double wide = layout.swaps_ab ? 2.5 : 1.6;
  const double per_column = problem.y.dtype == DType::f32 ? wide : 1.35;
  return per_column * layout.acc_cols * layout.consumer_warps / candidate.split_k;
}

// What small blocks add to 128 of K.
double fine_cycles(const Kernel& kernel, const sm90::Layout& layout) {
  const int chunks = 128 / kernel.grain.cols;
  const double columns = real(layout.acc_cols) * layout.consumer_warps / sm90::kGroupWarps;
  if (kernel.scaling == Scaling::operand) return 0.15 * columns;
  if (!is_fp8(kernel.x)) return 0.6 * chunks * columns;
  if (layout.swaps_ab) return 3 * chunks * columns;
  return kernel.grain.w_rows == 1 ? 1.85 * chunks * columns : 1.1 * (chunks - 1) * columns;
}

double fp8_step(const Kernel& kernel, const sm90::Layout& layout, const Problem& problem) {
  constexpr double kAligningCyclesPerRow = 4.5;
  constexpr double kWideTensorCyclesPerColumn = 1;  // for each warp, with 16-bit operands
  constexpr double kGroupCycles = 96;
  constexpr double kGroupCyclesPerFourRows = 164;

  const Pace pace = pace_of(kernel, layout);
  double cycles = pace.fixed + (pace.per_column * layout.acc_cols);
  if (!is_fp8(kernel.x)) {
    cycles = std::max(cycles, kWideTensorCyclesPerColumn * layout.acc_cols * layout.consumer_warps);
  }
  if (kernel.quantizes && problem.x_source.mode == ActQuant::group) {
    cycles =
        std::max(cycles, kGroupCycles + (kGroupCyclesPerFourRows * real(ceil_div(problem.m(), 4))));
  }
  if (kernel.is_fine()) cycles += fine_cycles(kernel, layout);
  if (kernel.aligns) cycles += kAligningCyclesPerRow * kernel.tile.n;
  return cycles * kernel.tile.k / 128;
}

double fp8_epilogue(const Candidate& candidate, const sm90::Layout& layout,
                    const Problem& problem) {
  if (layout.swaps_ab) return 15.4 * layout.acc_cols;
  if (candidate.kernel().pingpong) return 650 + (16.0 * layout.acc_cols);
  return 650 + ((problem.scales_vary_along_k() ? 8.4 : 10.6) * layout.acc_cols);
}

KernelCost hopper_cost(const Candidate& candidate, const Problem& problem) {
  constexpr double kMemoryLatency = 1570;
  constexpr double kLaunch = 2840;
  constexpr double kExchange = 243;
  constexpr double kExchangePerPart = 50;
  constexpr double kExchangePerWarpRow = 3.8;

  const Kernel& kernel = candidate.kernel();
  const sm90::Layout layout(kernel);
  const bool is_fp8 = problem.has_fp8_weights();
  const double pair_launch = is_fp8 ? 190 : 460;
  const double step = (is_fp8 ? fp8_step : float_step)(kernel, layout, problem);
  double epilogue = (is_fp8 ? fp8_epilogue : float_epilogue)(candidate, layout, problem);
  if (candidate.split_k > 1) {
    const double rows = real(std::min<int64_t>(problem.m(), kernel.tile.m));
    epilogue += kExchange + (kExchangePerPart * candidate.split_k) +
                (kExchangePerWarpRow * rows * layout.consumer_warps);
  }
  // Weights that no other cluster loads first all come from memory.
  const bool misses_l2 = is_fp8 && !layout.swaps_ab && problem.m() <= 2 * kernel.tile.m;
  const double lead = layout.stages - (misses_l2 ? 1.5 : 1);
  return {.k_step = overlapped(step, kMemoryLatency / lead),
          .epilogue = epilogue,
          .launch = kLaunch + (candidate.sharing_blocks > 1 ? pair_launch : 0)};
}

}  // namespace

KernelCost kernel_cost(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.is_hopper()) return hopper_cost(candidate, problem);
  if (kernel.family == Family::portable_mma) {
    return {.k_step = kernel.scaling == Scaling::epilogue ? 2500.0 : 2300.0,
            .epilogue = 3000,
            .launch = 8000};
  }
  if (kernel.family == Family::portable_stream) {
    return {.k_step = 215, .epilogue = 600, .launch = 8000};
  }
  return {.k_step = 1500, .epilogue = 3000, .launch = 8000};
}

}  // namespace mirgemm::plan
