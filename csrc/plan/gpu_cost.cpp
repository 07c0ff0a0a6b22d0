// One model for every GPU kernel: the SMs' work and the memory's overlap, and the rest adds up.
//
// The constants are cycles of 1.755 GHz, fitted to the time of each candidate on an H100 (see
// `python -m benchmarks candidates`). Only differences between candidates matter.
#include <algorithm>
#include <cmath>

#include "plan/cost.h"
#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

constexpr double real(int64_t value) { return static_cast<double>(value); }

// The larger of two times that overlap, and a little more when they are close.
double overlapped(double a, double b) {
  const auto fourth_power = [](double value) { return value * value * value * value; };
  return std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b)));
}

struct KernelCost {
  double k_step;    // of one tile, on one SM
  double epilogue;  // of one tile
  double launch;
};

// Cycles for 128 of K, by the columns of wgmma's result.
struct Pace {
  double fixed;
  double per_column;
};

Pace pace_of(const Kernel& kernel, const sm90::Layout& layout) {
  const bool is_scaled = kernel.scaling != Scaling::epilogue;
  const bool is_alone = layout.consumer_warps == sm90::kGroupWarps;
  // NOLINTBEGIN(modernize-use-designated-initializers): a table
  if (!layout.is_swapped) {
    if (is_alone) return is_scaled ? Pace{86, 2.24} : Pace{103, 2.0};
    if (layout.rounds > 1) return is_scaled ? Pace{173, 4.12} : Pace{48, 4.26};
    if (!is_scaled) return {13, 4.26};
    return layout.reads_scales_ahead ? Pace{66, 4.4} : Pace{98, 4.12};
  }
  if (is_fp8(kernel.x)) {
    if (is_alone) return is_scaled ? Pace{187, 2.17} : Pace{205, 0.69};
    return {138, 3.0};
  }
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
  const double columns = layout.sum_cols * layout.consumer_warps;
  const int64_t rows =
      std::min<int64_t>(problem.m(), kernel.tile.m) + std::min<int64_t>(problem.n(), kernel.tile.n);
  return overlapped(kernel.splits ? kSplitting + (1.5 * columns) : 0.5 * columns,
                    real(rows * sm90::kSwizzleBytes) / kLoadedBytesPerCycle);
}

double float_epilogue(const Candidate& candidate, const sm90::Layout& layout,
                      const Problem& problem) {
  const double wide = layout.is_swapped ? 2.5 : 1.6;
  const double per_column = problem.y.dtype == DType::f32 ? wide : 1.35;
  return per_column * layout.sum_cols * layout.consumer_warps / candidate.split_k;
}

double fp8_step(const Kernel& kernel, const sm90::Layout& layout, const Problem& problem) {
  constexpr double kCyclesPerSegment = 6;
  constexpr double kWideTensorCyclesPerColumn = 1;  // for each warp, with 16-bit operands
  constexpr double kGroupCycles = 96;
  constexpr double kGroupCyclesPerFourRows = 164;

  const Pace pace = pace_of(kernel, layout);
  double cycles = pace.fixed + (pace.per_column * layout.sum_cols);
  if (!layout.is_swapped && kernel.scaling == Scaling::k_loop) {
    cycles += kCyclesPerSegment * layout.segments;
  }
  if (!is_fp8(kernel.x)) {
    cycles = std::max(cycles, kWideTensorCyclesPerColumn * layout.sum_cols * layout.consumer_warps);
  }
  if (kernel.quantizes && problem.x_source.mode == ActQuant::group) {
    cycles =
        std::max(cycles, kGroupCycles + (kGroupCyclesPerFourRows * real(ceil_div(problem.m(), 4))));
  }
  return cycles * kernel.tile.k / 128;
}

KernelCost hopper_cost(const Candidate& candidate, const Problem& problem) {
  constexpr double kMemoryLatency = 1570;
  constexpr double kLaunch = 2840;
  constexpr double kEpilogueCyclesPerColumn = 15.4;
  constexpr double kExchange = 243;
  constexpr double kExchangePerPart = 50;
  constexpr double kExchangePerWarpRow = 3.8;

  const Kernel& kernel = candidate.kernel();
  const sm90::Layout layout(kernel);
  const bool is_fp8 = problem.has_fp8_weights();
  const double pair_launch = is_fp8 ? 190 : 460;
  const double step = (is_fp8 ? fp8_step : float_step)(kernel, layout, problem);
  double epilogue = is_fp8 ? kEpilogueCyclesPerColumn * layout.sum_cols
                           : float_epilogue(candidate, layout, problem);
  if (candidate.split_k > 1) {
    const double rows = real(std::min<int64_t>(problem.m(), kernel.tile.m));
    epilogue += kExchange + (kExchangePerPart * candidate.split_k) +
                (kExchangePerWarpRow * rows * layout.consumer_warps);
  }
  return {.k_step = overlapped(step, kMemoryLatency / (layout.stages - 1)),
          .epilogue = epilogue,
          .launch = kLaunch + (candidate.sharing_blocks > 1 ? pair_launch : 0)};
}

KernelCost kernel_cost(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.is_hopper()) return hopper_cost(candidate, problem);
  if (kernel.family == Family::portable_mma) {
    return {.k_step = kernel.scaling == Scaling::epilogue ? 2500.0 : 2300.0,
            .epilogue = 3000,
            .launch = 8000};
  }
  if (kernel.family == Family::portable_stream)
    return {.k_step = 215, .epilogue = 600, .launch = 8000};
  return {.k_step = 1500, .epilogue = 3000, .launch = 8000};
}

// What the busiest SM does, but for its last epilogue.
double sm_cycles(const Plan& plan, const KernelCost& cost, const Problem& problem,
                 const DeviceInfo& device) {
  // The GPU is power-limited, so a wave that leaves SMs idle runs the others a little faster.
  constexpr double kIdleSmRefund = 0.123;
  constexpr double kFreshWaveCycles = 8000;
  constexpr double kAmaxCyclesPerValue = 0.138;

  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const bool is_split = candidate.split_k > 1;
  const int64_t tiles = plan.schedule.count();
  const int places =
      kernel.is_hopper() ? device.resident_clusters.at(candidate.cluster()) : device.processors;
  const int blocks_per_sm = is_split && tiles > places ? kernel.blocks_per_sm : 1;
  const int64_t wave_tiles = int64_t{places} * blocks_per_sm;
  const double waves = real(ceil_div(tiles, wave_tiles));

  const double sharing_slowdown = is_fp8(kernel.x) ? 1.54 : 1.37;  // of two blocks on one SM
  const int64_t steps = ceil_div(ceil_div(problem.k(), kernel.tile.k), candidate.split_k);
  const double loop = real(steps) * cost.k_step * (blocks_per_sm > 1 ? sharing_slowdown : 1);
  // A cluster that splits K has one tile, so each wave starts afresh, and with nothing prefetched.
  const double between_waves = cost.epilogue + (is_split ? kFreshWaveCycles : 0);
  double cycles = (std::lerp(waves, real(tiles) / real(wave_tiles), kIdleSmRefund) * loop) +
                  ((waves - 1) * between_waves);

  const ActQuant mode = problem.x_source.mode;
  if (kernel.quantizes && (mode == ActQuant::token || mode == ActQuant::tensor)) {
    cycles += kAmaxCyclesPerValue * real(problem.m() * problem.k());
  }
  return cycles;
}

// Of act_quant, beyond what sm_cycles counts.
double quantizing_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  constexpr double kInsideKernel = 1410;
  constexpr double kOwnKernel = 2290;
  constexpr double kGroupsInOwnKernel = 240;

  const XSource& source = problem.x_source;
  if (source.mode == ActQuant::none) return 0;
  if (kernel.quantizes) return kInsideKernel;
  const double bytes = real(problem.m() * problem.k()) * (bytes_of(source.values.dtype) + 1);
  return kOwnKernel + (source.mode == ActQuant::group ? kGroupsInOwnKernel : 0) +
         (bytes / device.memory_bytes_per_cycle);
}

double x_bytes(const Problem& problem) {
  return real(problem.m() * problem.k()) * real(problem.batches) * bytes_of(problem.x.values.dtype);
}

// Of one matrix.
double w_bytes(const Problem& problem) {
  return real(problem.n() * problem.k()) * bytes_of(problem.w.values.dtype);
}

double w_matrices_read(const Problem& problem) {
  if (problem.w.batch_stride == 0) return 1;
  return problem.routing.exists() ? likely_experts(problem) : real(problem.batches);
}

Load load_of(const Plan& plan, const KernelCost& cost, const Problem& problem,
             const DeviceInfo& device) {
  // Below 1, as it also evens out what `overlapped` adds.
  constexpr double kMemoryWeight = 0.84;
  constexpr double kPrefetchedCycles = 1560;

  const Kernel& kernel = plan.candidate.kernel();
  const double y_bytes =
      real(problem.m() * problem.n()) * real(problem.batches) * bytes_of(problem.y.dtype);
  const double bytes = x_bytes(problem) + (w_bytes(problem) * w_matrices_read(problem)) + y_bytes;
  const double prefetched = kernel.is_hopper() && !kernel.grouped ? kPrefetchedCycles : 0;
  return {.arithmetic = sm_cycles(plan, cost, problem, device),
          .memory =
              std::max(0.0, (kMemoryWeight * bytes / device.memory_bytes_per_cycle) - prefetched)};
}

}  // namespace

Load gpu_load(const Plan& plan, const Problem& problem, const DeviceInfo& device) {
  return load_of(plan, kernel_cost(plan.candidate, problem), problem, device);
}

double gpu_cycles(const Plan& plan, const Problem& problem, const DeviceInfo& device) {
  // Reads from L2 overlap the arithmetic, but cost power and so clock speed.
  constexpr double kL2BytesPerLostCycle = 40300;
  // A call ends with its slowest block.
  constexpr double kCyclesPerBlock = 8.3;
  // Blocks that leave room for another set up during the call before, but spread less evenly.
  constexpr double kEarlyStartCycles = 400;
  constexpr double kUnevenShare = 0.033;

  const Kernel& kernel = plan.candidate.kernel();
  const KernelCost cost = kernel_cost(plan.candidate, problem);

  const auto [arithmetic, memory] = load_of(plan, cost, problem, device);
  const double l2_bytes = (x_bytes(problem) * plan.schedule.tiles_n) +
                          (w_bytes(problem) * real(problem.batches) * plan.schedule.tiles_m);
  const int64_t first_blocks =
      std::min(plan.blocks, int64_t{device.processors} * kernel.blocks_per_sm);

  double cycles = cost.launch + quantizing_cycles(kernel, problem, device) +
                  overlapped(arithmetic, memory) + cost.epilogue +
                  (l2_bytes / kL2BytesPerLostCycle) + (kCyclesPerBlock * real(first_blocks));
  if (kernel.blocks_per_sm > 1) {
    const bool follows_product = problem.x_source.mode == ActQuant::none;
    cycles += (kUnevenShare * memory) - (follows_product ? kEarlyStartCycles : 0);
  }
  return cycles;
}

}  // namespace mirgemm::plan
