// One model for every GPU kernel: the SMs' work and the memory's overlap, and the rest adds up.
//
// The constants are cycles of 1.755 GHz, fitted to the time of each candidate on an H100 (see
// `python -m benchmarks candidates`). Only differences between candidates matter.
#include <algorithm>
#include <cmath>

#include "plan/cost.h"
#include "plan/kernel_cost.h"

namespace mirgemm::plan {
namespace {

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

  // Of two blocks on one SM. An aligner leaves the other no bandwidth in shared memory.
  const double sharing_slowdown = kernel.aligns ? 1.9 : (is_fp8(kernel.x) ? 1.54 : 1.37);
  const int64_t steps = ceil_div(ceil_div(problem.k(), kernel.tile.k), candidate.split_k);
  const double loop = real(steps) * cost.k_step * (blocks_per_sm > 1 ? sharing_slowdown : 1);
  const double exposed = kernel.pingpong ? std::max(cost.epilogue - loop, 0.0) : cost.epilogue;
  // A cluster that splits K has one tile, so each wave starts afresh, and with nothing prefetched.
  const double between_waves = exposed + (is_split ? kFreshWaveCycles : 0);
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

double widening_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  constexpr double kLaunch = 3000;
  if (!widens_first(problem, kernel)) return 0;
  const double bytes = real(problem.m() * problem.k()) * (bytes_of(kernel.x) + 1);
  return kLaunch + (bytes / device.memory_bytes_per_cycle);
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
                  widening_cycles(kernel, problem, device) + overlapped(arithmetic, memory) +
                  cost.epilogue + (l2_bytes / kL2BytesPerLostCycle) +
                  (kCyclesPerBlock * real(first_blocks));
  if (kernel.blocks_per_sm > 1) {
    const bool follows_product = problem.x_source.mode == ActQuant::none;
    cycles += (kUnevenShare * memory) - (follows_product ? kEarlyStartCycles : 0);
  }
  return cycles;
}

}  // namespace mirgemm::plan
