// One model for every GPU kernel: the SMs' work and the memory's overlap, and the rest adds up.
#include "cuda/cost.h"

#include <algorithm>
#include <cmath>

#include "config/cost.h"

namespace mirgemm::gpu {
namespace {

// The GPU is power-limited, so a wave that leaves SMs idle runs the others a little faster.
MIRGEMM_FITTED(kIdleSmRefundShare, 0.123);
// Below 1, as it also evens out what `overlapped` adds.
MIRGEMM_FITTED(kMemoryTimeShare, 0.84);
// Reads from L2 overlap the arithmetic, but cost power and so clock speed.
MIRGEMM_FITTED(kL2BytesPerLostCycle, 40300);
// A call ends with its slowest block.
MIRGEMM_FITTED(kStragglerCyclesPerBlock, 8.3);
// The SMs of a last wave cannot quite keep memory busy. Narrow tiles, with more stages, can.
MIRGEMM_FITTED(kIdleSmMemoryShare, 0.15);
// Nor can those of a single wave, if some SMs have no block.
MIRGEMM_FITTED(kUnusedSmMemoryShare, 0.045);
// Memory is slower for weights that several clusters ask for.
MIRGEMM_FITTED(kSharedWeightsMemoryShare, 0.06);
// A grid of blocks that share SMs, or that quantize x, sets up during the product before it if it
// takes at most half of the GPU.
MIRGEMM_FITTED(kEarlyStartCycles, 400);
MIRGEMM_FITTED(kQuantizingEarlyStartCycles, 700);
// Blocks that leave room for another on their SM spread less evenly.
MIRGEMM_FITTED(kUnevenSpreadShare, 0.033);
MIRGEMM_FITTED(kPairedUpShare, 0.1);

MIRGEMM_FITTED(kQuantizeInProducerCycles, 1550);
MIRGEMM_FITTED(kQuantizePassCycles, 1950);
MIRGEMM_FITTED(kQuantizeGroupsCycles, 240);
MIRGEMM_FITTED(kWidenPassCycles, 3000);
MIRGEMM_FITTED(kFusionPassCycles, 1500);

// What the busiest SM does, but for its last epilogue.
double sm_cycles(const Plan& plan, const TileCost& cost, const Problem& problem) {
  const Candidate& candidate = plan.candidate;
  const int64_t tiles = plan.schedule.count();
  const double waves = real(ceil_div(tiles, cost.wave_tiles));
  const int64_t steps =
      ceil_div(ceil_div(problem.k(), candidate.kernel().tile.k), candidate.split_k);
  const StreamK& cut = plan.stream_k;
  const double last_wave = cut.parts > 1 ? real(cut.first_steps) / real(steps) : 1;
  const double felt_waves = std::lerp(waves - 1 + last_wave, real(tiles) / real(cost.wave_tiles),
                                      double{kIdleSmRefundShare});
  return (felt_waves * (real(steps) * cost.step_cycles)) +
         ((waves - 1) * cost.between_waves_cycles) + cost.prologue_cycles + cost.fixup_cycles;
}

// Of the places in all waves, if there are several.
double idle_share(const Plan& plan, const TileCost& cost) {
  const int64_t tiles = plan.schedule.count();
  if (tiles <= cost.wave_tiles) return 0;
  return 1 - (real(tiles) / real(round_up(tiles, cost.wave_tiles)));
}

double unused_share(const Plan& plan, const DeviceInfo& device) {
  return std::max(0.0, 1 - (real(plan.blocks) / device.processors));
}

double early_start_cycles(const Plan& plan, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = plan.candidate.kernel();
  const int64_t places = int64_t{device.processors} * kernel.blocks_per_sm;
  if (2 * plan.blocks > places) return 0;
  if (kernel.quantizes()) return kQuantizingEarlyStartCycles;
  const bool follows_product = problem.x_source.mode == ActQuant::none;
  return follows_product && kernel.blocks_per_sm > 1 ? kEarlyStartCycles : 0.0;
}

// Of act_quant, beyond what sm_cycles counts.
double quantizing_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  const XSource& source = problem.x_source;
  if (source.mode == ActQuant::none || kernel.mainloop_quantizes()) return 0;
  if (kernel.producer_quantizes()) return kQuantizeInProducerCycles;
  const double bytes = real(problem.m() * problem.k()) * (bytes_of(source.values.dtype) + 1);
  return kQuantizePassCycles + (source.mode == ActQuant::group ? kQuantizeGroupsCycles : 0.0) +
         (bytes / device.memory_bytes_per_cycle);
}

double widening_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  if (!kernel.uses_tensor_cores() || kernel.quantizes() || kernel.x == problem.x.values.dtype)
    return 0;
  const double bytes = real(problem.m() * problem.k()) * (bytes_of(kernel.x) + 1);
  return kWidenPassCycles + (bytes / device.memory_bytes_per_cycle);
}

// Of a pass that does what the kernel does not fuse.
double fusion_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  if (kernel.fuses() || !problem.is_fused()) return 0;
  const Matrix& residual = problem.fusion.residual;
  const int read_bytes = (problem.weights * std::max(bytes_of(problem.y.dtype), 2)) +
                         (residual.data != nullptr ? bytes_of(residual.dtype) : 0);
  const double bytes = real(problem.m() * problem.n()) * (read_bytes + bytes_of(problem.y.dtype));
  return kFusionPassCycles + (bytes / device.memory_bytes_per_cycle);
}

// Of writing the rows of x in order, for a kernel that could have gathered them.
double sorting_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  if (problem.routing.sources == nullptr || kernel.gathers()) return 0;
  return real(problem.m() * problem.k()) / device.memory_bytes_per_cycle;
}

double x_bytes(const Kernel& kernel, const Problem& problem) {
  const DType dtype =
      (kernel.mainloop_quantizes() ? problem.x_source.values : problem.x.values).dtype;
  return real(problem.m() * problem.k()) * real(problem.batches) * bytes_of(dtype);
}

// Of one expert or batch.
double w_bytes(const Problem& problem) {
  return real(problem.total_n() * problem.k()) * bytes_of(problem.w.values.dtype);
}

double w_matrices_read(const Problem& problem) {
  if (problem.w.batch_stride == 0) return 1;
  return problem.routing.exists() ? likely_experts(problem) : real(problem.batches);
}

double memory_cycles(const Kernel& kernel, const TileCost& cost, const Problem& problem,
                     const DeviceInfo& device) {
  const double y_bytes = real(problem.m() * (kernel.is_gated() ? problem.n() : problem.total_n())) *
                         real(problem.batches) * bytes_of(problem.y.dtype);
  const double bytes =
      x_bytes(kernel, problem) + (w_bytes(problem) * w_matrices_read(problem)) + y_bytes;
  return std::max(
      0.0, (kMemoryTimeShare * bytes / device.memory_bytes_per_cycle) - cost.prefetched_cycles);
}

}  // namespace

void estimate(Plan& plan, const TileCost& cost, const Problem& problem, const DeviceInfo& device) {
  const Kernel& kernel = plan.candidate.kernel();
  plan.load = {.arithmetic = sm_cycles(plan, cost, problem),
               .memory = memory_cycles(kernel, cost, problem, device)};
  const double l2_bytes = (x_bytes(kernel, problem) * plan.schedule.tiles_n) +
                          (w_bytes(problem) * real(problem.batches) * plan.schedule.tiles_m);
  const int64_t first_blocks =
      std::min(plan.blocks, int64_t{device.processors} * kernel.blocks_per_sm);

  plan.cycles = cost.launch_cycles + quantizing_cycles(kernel, problem, device) +
                widening_cycles(kernel, problem, device) + fusion_cycles(kernel, problem, device) +
                sorting_cycles(kernel, problem, device) +
                overlapped(plan.load.arithmetic, plan.load.memory) + cost.epilogue_cycles +
                (l2_bytes / kL2BytesPerLostCycle) + (kStragglerCyclesPerBlock * real(first_blocks));
  if (kernel.is_hopper() && kernel.tile.m >= 64 && plan.stream_k.parts == 1) {
    plan.cycles += kIdleSmMemoryShare * idle_share(plan, cost) * plan.load.memory;
  }
  if (kernel.is_hopper() && problem.has_fp8_weights()) {
    plan.cycles += kUnusedSmMemoryShare * unused_share(plan, device) * plan.load.memory;
    if (plan.schedule.tiles_m > 1 && !problem.routing.exists()) {
      plan.cycles += kSharedWeightsMemoryShare * w_bytes(problem) / device.memory_bytes_per_cycle;
    }
  }
  if (kernel.blocks_per_sm > 1) {
    // Behind a small kernel, lone blocks pair up on SMs. Those of more rows then fall behind.
    const bool falls_behind = kernel.tile.m > 16 && plan.candidate.cluster() == 1;
    plan.cycles += (falls_behind ? kPairedUpShare : kUnevenSpreadShare) * plan.load.memory;
  }
  plan.cycles -= early_start_cycles(plan, problem, device);
}

}  // namespace mirgemm::gpu
