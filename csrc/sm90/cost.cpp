#include "sm90/cost.h"

#include <algorithm>
#include <cmath>

#include "config/cost.h"
#include "sm90/layout.h"

namespace mirgemm::sm90 {
namespace {

// With FP8 weights, 128 of K takes a mainloop some fixed cycles, and some for each column of
// wgmma's result. "Lone" kernels have one consumer warpgroup, and "scaled" ones have block scales.
struct Pace {
  double fixed_cycles;
  double column_cycles;
};

MIRGEMM_FITTED(kPlainStepCycles, 20);
MIRGEMM_FITTED(kPlainColumnCycles, 4.2);
MIRGEMM_FITTED(kScaledStepCycles, 89.3);
MIRGEMM_FITTED(kScaledTwoRoundStepCycles, 105);
MIRGEMM_FITTED(kScaledBurstStepCycles, 74.3);
MIRGEMM_FITTED(kScaledColumnCycles, 4.2);
MIRGEMM_FITTED(kNarrowStepCycles, 52.3);
MIRGEMM_FITTED(kNarrowScaledStepCycles, 115);
MIRGEMM_FITTED(kLoneStepCycles, 50);
MIRGEMM_FITTED(kLoneColumnCycles, 1.85);
MIRGEMM_FITTED(kLoneScaledStepCycles, 66);
MIRGEMM_FITTED(kLoneScaledColumnCycles, 2.22);
MIRGEMM_FITTED(kFastStepCycles, 10);
MIRGEMM_FITTED(kFastColumnCycles, 4.15);
MIRGEMM_FITTED(kPingPongStepCycles, 32);
MIRGEMM_FITTED(kPingPongColumnCycles, 4.03);

MIRGEMM_FITTED(kSwapABStepCycles, 235);
MIRGEMM_FITTED(kSwapABColumnCycles, 2.45);
MIRGEMM_FITTED(kSwapABScaledStepCycles, 235);
MIRGEMM_FITTED(kSwapABScaledColumnCycles, 6.7);
MIRGEMM_FITTED(kSwapABThreeStepCycles, 240);
MIRGEMM_FITTED(kSwapABThreeColumnCycles, 4.5);
MIRGEMM_FITTED(kSwapABThreeScaledColumnCycles, 10);
MIRGEMM_FITTED(kSwapABWideStepCycles, 5);
MIRGEMM_FITTED(kSwapABWideColumnCycles, 4.2);
MIRGEMM_FITTED(kSwapABLoneStepCycles, 205);
MIRGEMM_FITTED(kSwapABLoneColumnCycles, 0.69);
MIRGEMM_FITTED(kSwapABLoneScaledStepCycles, 187);
MIRGEMM_FITTED(kSwapABLoneScaledColumnCycles, 2.17);

// Mixed-input mainloops, by their consumer warpgroups: one, two or three.
MIRGEMM_FITTED(kMixedLoneStepCycles, 394);
MIRGEMM_FITTED(kMixedLoneColumnCycles, 1.85);
MIRGEMM_FITTED(kMixedLoneScaledStepCycles, 404);
MIRGEMM_FITTED(kMixedLoneScaledColumnCycles, 2.9);
MIRGEMM_FITTED(kMixedTwoStepCycles, 535);
MIRGEMM_FITTED(kMixedTwoColumnCycles, 4.6);
MIRGEMM_FITTED(kMixedTwoScaledStepCycles, 620);
MIRGEMM_FITTED(kMixedTwoScaledColumnCycles, 5.33);
MIRGEMM_FITTED(kMixedTwoOperandStepCycles, 1030);
MIRGEMM_FITTED(kMixedTwoOperandColumnCycles, 3.3);
MIRGEMM_FITTED(kMixedThreeStepCycles, 744);
MIRGEMM_FITTED(kMixedThreeColumnCycles, 8.48);
MIRGEMM_FITTED(kMixedThreeOperandStepCycles, 1233);
MIRGEMM_FITTED(kMixedThreeOperandColumnCycles, 6.8);

// Widening mainloops. Several warpgroups keep the tensor cores busy, and these are for each of
// them.
MIRGEMM_FITTED(kWideningStepCycles, 90);
MIRGEMM_FITTED(kWideningColumnCycles, 4);
MIRGEMM_FITTED(kWideningScaledStepCycles, 145);
MIRGEMM_FITTED(kWideningScaledColumnCycles, 3.65);
MIRGEMM_FITTED(kWideningLoneStepCycles, 280);
MIRGEMM_FITTED(kWideningLoneColumnCycles, 1.7);
MIRGEMM_FITTED(kWideningLoneScaledStepCycles, 300);
MIRGEMM_FITTED(kWideningLoneScaledColumnCycles, 3);

// The quantizing mainloop: the time for a warp to take its rows, and for each run of a lane's. The
// latter is for the warp itself, and for each one on its scheduler.
MIRGEMM_FITTED(kResidentRowsCycles, 100);
MIRGEMM_FITTED(kResidentRunCycles, 285);
MIRGEMM_FITTED(kResidentWarpRunCycles, 144);
MIRGEMM_FITTED(kResidentGroupRunCycles, 25);

// What fine-grained scales add, for each column of each warpgroup, and most for each chunk too.
MIRGEMM_FITTED(kFineOperandColumnCycles, 0.15);
MIRGEMM_FITTED(kFineMixedChunkCycles, 0.6);
MIRGEMM_FITTED(kFineSwapABChunkCycles, 3);
MIRGEMM_FITTED(kFineRowChunkCycles, 1.85);
MIRGEMM_FITTED(kFineBlockChunkCycles, 1.1);

// Producers.
MIRGEMM_FITTED(kMemoryLatencyCycles, 1570);
MIRGEMM_FITTED(kLoadedBytesPerCycle, 50);
MIRGEMM_FITTED(kFp8LoadedBytesPerCycle, 110);
MIRGEMM_FITTED(kPrefetchedCycles, 1560);
MIRGEMM_FITTED(kAlignRowCycles, 4.5);
MIRGEMM_FITTED(kGatherStepCycles, 280);
MIRGEMM_FITTED(kScaledGatherStepCycles, 500);
MIRGEMM_FITTED(kAmaxValueCycles, 0.22);
MIRGEMM_FITTED(kGroupQuantizeStepCycles, 190);
MIRGEMM_FITTED(kGroupQuantizePassesStepCycles, 350);
MIRGEMM_FITTED(kBf16x3SplitCycles, 350);
// With many rows, a lone kernel's short K step waits this long for each megabyte of x.
MIRGEMM_FITTED(kLoneXMegabyteCycles, 27);

// Epilogues. Those of float products are for each column of each warp.
MIRGEMM_FITTED(kEpilogueCycles, 650);
MIRGEMM_FITTED(kEpilogueColumnCycles, 10.6);
MIRGEMM_FITTED(kScaledEpilogueColumnCycles, 8.4);
MIRGEMM_FITTED(kDeepEpilogueColumnCycles, 9.39);
MIRGEMM_FITTED(kPingPongEpilogueColumnCycles, 16);
MIRGEMM_FITTED(kSwapABEpilogueColumnCycles, 15.4);
// What a fused epilogue adds for each column of y.
MIRGEMM_FITTED(kActivationColumnCycles, 18);
MIRGEMM_FITTED(kResidualColumnCycles, 7);
MIRGEMM_FITTED(kFp8OutputColumnCycles, 3);
MIRGEMM_FITTED(kThreadStoreCycles, 300);
MIRGEMM_FITTED(kHalfOutputColumnCycles, 1.35);
MIRGEMM_FITTED(kFloatOutputColumnCycles, 1.6);
MIRGEMM_FITTED(kSwapABFloatOutputColumnCycles, 2.5);
// What a store warp saves between tiles for each column, and a pass that overlaps the epilogue.
MIRGEMM_FITTED(kStoreWarpColumnCycles, 3);
MIRGEMM_FITTED(kOverlappedPassCycles, 400);

// Launches and clusters.
MIRGEMM_FITTED(kLaunchCycles, 2840);
MIRGEMM_FITTED(kPairLaunchCycles, 190);
MIRGEMM_FITTED(kFloatPairLaunchCycles, 460);
// A K step is this much longer for each doubling of the pairs that multicast the same tile.
MIRGEMM_FITTED(kCrowdedMulticastCycles, 8);
// A mainloop with a copy for each offset in a block of scales is long to fetch, and slower.
MIRGEMM_FITTED(kLoopCopiesCycles, 560);
MIRGEMM_FITTED(kLoopCopiesStepCycles, 20.2);
MIRGEMM_FITTED(kReductionCycles, 243);
MIRGEMM_FITTED(kReductionPartCycles, 50);
MIRGEMM_FITTED(kReductionWarpRowCycles, 4.6);
// Two warpgroups with an FP8 x wait on their loads, which are slower where a cluster splits K.
MIRGEMM_FITTED(kSplitFp8StepShare, 0.1);
// Stream-K: a fixed time, that for a block to move each float, and for L2 to take in each.
MIRGEMM_FITTED(kFixupCycles, 5560);
MIRGEMM_FITTED(kFixupFloatCycles, 0.0774);
MIRGEMM_FITTED(kWorkspaceFloatCycles, 0.00103);
// The same where a second kernel adds up the parts.
MIRGEMM_FITTED(kReductionKernelCycles, 2400);
MIRGEMM_FITTED(kReducedFloatCycles, 0.0043);
// Such a product of floats waits on its loads, and so loses without multicast.
MIRGEMM_FITTED(kUnpairedPartsCycles, 1500);
// A cluster that splits K has one tile, so each wave starts afresh, and with nothing prefetched.
MIRGEMM_FITTED(kFreshWaveCycles, 8000);
// How much longer a K step takes with two blocks on an SM.
MIRGEMM_FITTED(kSharedSmSlowdown, 1.54);
MIRGEMM_FITTED(kMixedSharedSmSlowdown, 1.45);
MIRGEMM_FITTED(kUnalignedSharedSmSlowdown, 1.9);

Pace mixed_input_pace(const Kernel& kernel, const Geometry& geometry) {
  const bool is_scaled = kernel.scales_in_loop();
  const bool scales_operand = kernel.scaling == Scaling::operand;
  if (geometry.warpgroups() == 1) {
    if (is_scaled) return {kMixedLoneScaledStepCycles, kMixedLoneScaledColumnCycles};
    return {kMixedLoneStepCycles, kMixedLoneColumnCycles};
  }
  if (geometry.warpgroups() == 2) {
    if (scales_operand) return {kMixedTwoOperandStepCycles, kMixedTwoOperandColumnCycles};
    if (is_scaled) return {kMixedTwoScaledStepCycles, kMixedTwoScaledColumnCycles};
    return {kMixedTwoStepCycles, kMixedTwoColumnCycles};
  }
  if (scales_operand) return {kMixedThreeOperandStepCycles, kMixedThreeOperandColumnCycles};
  return {kMixedThreeStepCycles, kMixedThreeColumnCycles};
}

Pace widening_pace(const Kernel& kernel, const Geometry& geometry) {
  const bool is_scaled = kernel.scales_in_loop();
  const int warpgroups = geometry.warpgroups();
  if (warpgroups == 1) {
    if (is_scaled) return {kWideningLoneScaledStepCycles, kWideningLoneScaledColumnCycles};
    return {kWideningLoneStepCycles, kWideningLoneColumnCycles};
  }
  return {warpgroups * (is_scaled ? kWideningScaledStepCycles : kWideningStepCycles),
          warpgroups * (is_scaled ? kWideningScaledColumnCycles : kWideningColumnCycles)};
}

Pace pace_of(const Kernel& kernel, const Layout& layout) {
  if (kernel.widens_w()) return widening_pace(kernel, layout.geometry);
  if (kernel.mainloop == MainloopKind::mixed_input)
    return mixed_input_pace(kernel, layout.geometry);
  if (kernel.is_pingpong()) return {kPingPongStepCycles, kPingPongColumnCycles};
  if (kernel.is_fast()) return {kFastStepCycles, kFastColumnCycles};
  const bool is_scaled = kernel.scales_in_loop();
  const bool is_lone = layout.geometry.warpgroups() == 1;
  if (kernel.swaps_ab()) {
    if (layout.geometry.warpgroups() > 2) {
      return {kSwapABThreeStepCycles,
              is_scaled ? kSwapABThreeScaledColumnCycles : kSwapABThreeColumnCycles};
    }
    if (!is_lone && is_scaled) return {kSwapABScaledStepCycles, kSwapABScaledColumnCycles};
    if (kernel.tile.m > 128) return {kSwapABWideStepCycles, kSwapABWideColumnCycles};
    if (!is_lone) return {kSwapABStepCycles, kSwapABColumnCycles};
    if (is_scaled) return {kSwapABLoneScaledStepCycles, kSwapABLoneScaledColumnCycles};
    return {kSwapABLoneStepCycles, kSwapABLoneColumnCycles};
  }
  if (is_lone && is_scaled) return {kLoneScaledStepCycles, kLoneScaledColumnCycles};
  if (is_lone) return {kLoneStepCycles, kLoneColumnCycles};
  if (layout.geometry.acc_cols <= 64 && !kernel.is_fine()) {
    return {is_scaled ? kNarrowScaledStepCycles : kNarrowStepCycles, kPlainColumnCycles};
  }
  if (!is_scaled) return {kPlainStepCycles, kPlainColumnCycles};
  if (layout.mainloop.orders_bursts) return {kScaledBurstStepCycles, kScaledColumnCycles};
  return {layout.mainloop.rounds > 1 ? kScaledTwoRoundStepCycles : kScaledStepCycles,
          kScaledColumnCycles};
}

// What fine-grained scales add to 128 of K.
double fine_cycles(const Kernel& kernel, const Geometry& geometry) {
  const int chunks = 128 / kernel.grain.cols;
  const double columns = geometry.acc_cols * geometry.warpgroups();
  if (kernel.scaling == Scaling::operand) return kFineOperandColumnCycles * columns;
  if (!is_fp8(kernel.x)) return kFineMixedChunkCycles * chunks * columns;
  if (kernel.swaps_ab()) return kFineSwapABChunkCycles * chunks * columns;
  return kernel.grain.w_rows == 1 ? kFineRowChunkCycles * chunks * columns
                                  : kFineBlockChunkCycles * (chunks - 1) * columns;
}

// For the quantizing mainloop to take a tile's rows of x.
double resident_cycles(const Layout& layout, const Problem& problem) {
  const Geometry& geometry = layout.geometry;
  const int lanes = layout.mainloop.row_lanes;
  const int64_t warps =
      ceil_div(std::min<int64_t>(problem.m(), geometry.tile.m) * lanes, kWarpThreads);
  const double runs = real(ceil_div(problem.k(), lanes * kVectorBytes));
  const bool has_groups = problem.x_source.mode == ActQuant::group;
  return (real(ceil_div(warps, geometry.consumer_warps)) *
          (kResidentRowsCycles + (runs * kResidentRunCycles))) +
         (real(ceil_div(warps, kWarpgroupWarps)) * runs *
          (kResidentWarpRunCycles + (has_groups ? kResidentGroupRunCycles : 0.0)));
}

double fp8_step_cycles(const Kernel& kernel, const Layout& layout, const Problem& problem) {
  const Geometry& geometry = layout.geometry;
  const Pace pace = pace_of(kernel, layout);
  double cycles = pace.fixed_cycles + (pace.column_cycles * geometry.acc_cols);
  if (!is_fp8(kernel.x)) {
    cycles = std::max(cycles, real(geometry.tensor_step_cycles) * 128 / kernel.tile.k);
  }
  if (kernel.producer_quantizes() && problem.x_source.mode == ActQuant::group) {
    cycles = std::max(cycles, double{problem.m() <= 4 ? kGroupQuantizeStepCycles
                                                      : kGroupQuantizePassesStepCycles});
  }
  if (kernel.is_fine()) cycles += fine_cycles(kernel, geometry);
  if (kernel.aligns()) cycles += kAlignRowCycles * kernel.tile.n;
  if (kernel.gathers()) {
    cycles += kernel.scales_in_loop() ? kScaledGatherStepCycles : kGatherStepCycles;
  }
  return cycles * kernel.tile.k / 128;
}

// With two float operands, a step takes what the tensor cores or the loads from L2 need.
double float_step_cycles(const Kernel& kernel, const Layout& layout, const Problem& problem) {
  const double tensor_cycles = layout.geometry.tensor_step_cycles;
  const int64_t rows =
      std::min<int64_t>(problem.m(), kernel.tile.m) + std::min<int64_t>(problem.n(), kernel.tile.n);
  // bf16x3 takes six products, of half a 16-bit kernel's K step each.
  return overlapped(kernel.is_bf16x3() ? kBf16x3SplitCycles + (3 * tensor_cycles) : tensor_cycles,
                    real(rows * kSwizzleBytes) / kLoadedBytesPerCycle);
}

// What one block fetches from L2 for a K step.
double loaded_bytes(const Candidate& candidate, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  const Tile tile = candidate.loaded_tile();
  const int x_rows = kernel.mainloop_quantizes() ? 0 : tile.m;
  const int64_t x_bytes = std::min<int64_t>(problem.m(), x_rows) * bytes_of(kernel.x);
  return real((x_bytes + (tile.n * bytes_of(kernel.w))) * tile.k);
}

double step_cycles(const Candidate& candidate, const Layout& layout, const Problem& problem) {
  const Kernel& kernel = candidate.kernel();
  const bool is_fp8 = problem.has_fp8_weights();
  // Weights that so few tiles share mostly come from memory.
  const bool misses_l2 = is_fp8 && !kernel.swaps_ab() && problem.m() <= 3 * kernel.tile.m;
  // Otherwise a deep kernel's further stage is no better than the prefetch that it replaces.
  const int stages = layout.producer.stages;
  const double stages_ahead = misses_l2 ? stages - 1.5 : stages - (kernel.is_deep ? 2 : 1);
  const double cycles = is_fp8
                            ? overlapped(fp8_step_cycles(kernel, layout, problem),
                                         loaded_bytes(candidate, problem) / kFp8LoadedBytesPerCycle)
                            : float_step_cycles(kernel, layout, problem);
  return overlapped(cycles, kMemoryLatencyCycles / stages_ahead);
}

double x_waiting_cycles(const Geometry& geometry, const Problem& problem) {
  constexpr int64_t kFewRows = 512;
  constexpr double kMostMegabytes = 6;
  if (problem.m() <= kFewRows) return 0;
  if (geometry.warpgroups() > 1 || !problem.has_fp8_weights() || problem.routing.exists()) return 0;
  const double megabytes = real(problem.m() * problem.k()) * bytes_of(geometry.x) / 1e6;
  return kLoneXMegabyteCycles * std::min(megabytes, kMostMegabytes);
}

double crowding_cycles(const Plan& plan, const Problem& problem) {
  if (plan.candidate.sharing_blocks == 1 || !problem.has_fp8_weights()) return 0;
  const double rows = plan.schedule.raster_height;
  const double pairs = plan.candidate.kernel().swaps_ab() ? real(plan.blocks) / 2 / rows : rows;
  return kCrowdedMulticastCycles * std::log2(std::max(pairs, 1.0));
}

double store_cycles(const Candidate& candidate, const Layout& layout, const Problem& problem) {
  const Geometry& geometry = layout.geometry;
  const Kernel& kernel = candidate.kernel();
  const int columns = kernel.is_gated() ? geometry.out_cols : geometry.acc_cols;
  if (!problem.has_fp8_weights()) {
    const double wide =
        kernel.swaps_ab() ? kSwapABFloatOutputColumnCycles : kFloatOutputColumnCycles;
    return (problem.y.dtype == DType::f32 ? wide : kHalfOutputColumnCycles) * columns *
           geometry.consumer_warps / candidate.split_k;
  }
  if (kernel.swaps_ab()) return kSwapABEpilogueColumnCycles * columns;
  if (kernel.is_pingpong()) return kEpilogueCycles + (kPingPongEpilogueColumnCycles * columns);
  const bool is_scaled = problem.scales_vary_along_k();
  const bool is_narrow = columns * bytes_of(problem.y.dtype) < kSwizzleBytes;
  // One panel that staging has no room for follows the others without a wait.
  const bool waits = kernel.is_deep && layout.epilogue.unstaged_panels > 1;
  return kEpilogueCycles + (is_narrow ? kThreadStoreCycles : 0.0) +
         (waits ? kDeepEpilogueColumnCycles * columns : 0.0) +
         ((is_scaled ? kScaledEpilogueColumnCycles : kEpilogueColumnCycles) * columns);
}

// Of an epilogue that another tile follows.
double hidden_cycles(const Layout& layout) {
  const double columns = layout.epilogue.has_store_warp ? layout.geometry.acc_cols : 0;
  return (kStoreWarpColumnCycles * columns) +
         (layout.mainloop.overlaps_epilogue ? kOverlappedPassCycles : 0.0);
}

double fusion_cycles(const Kernel& kernel, const Problem& problem) {
  if (!kernel.fuses()) return 0;
  const Fusion& fusion = problem.fusion;
  return kernel.out_cols() *
         ((fusion.activation != Activation::none ? kActivationColumnCycles : 0.0) +
          (fusion.residual.data != nullptr ? kResidualColumnCycles : 0.0) +
          (is_fp8(problem.y.dtype) ? kFp8OutputColumnCycles : 0.0));
}

double reduction_cycles(const Candidate& candidate, const Geometry& geometry,
                        const Problem& problem) {
  if (candidate.split_k == 1) return 0;
  const double rows = real(std::min<int64_t>(problem.m(), geometry.tile.m));
  return kReductionCycles + (kReductionPartCycles * candidate.split_k) +
         (kReductionWarpRowCycles * rows * geometry.consumer_warps);
}

// The first part's block reads the others, which all blocks write at about the same time.
double fixup_cycles(const Plan& plan) {
  const StreamK& cut = plan.stream_k;
  if (cut.parts == 1) return 0;
  const Tile& tile = plan.candidate.kernel().tile;
  const double blocks = real(cut.split_tiles * plan.candidate.sharing_blocks);
  if (plan.candidate.reduces_apart) {
    return kReductionKernelCycles + (kReducedFloatCycles * blocks * cut.parts * tile.m * tile.n);
  }
  return kFixupCycles + ((kFixupFloatCycles + (kWorkspaceFloatCycles * blocks)) * (cut.parts - 1) *
                         tile.m * tile.n);
}

double shared_sm_slowdown(const Kernel& kernel) {
  if (kernel.aligns()) return kUnalignedSharedSmSlowdown;
  return is_fp8(kernel.x) ? kSharedSmSlowdown : kMixedSharedSmSlowdown;
}

}  // namespace

// Writing is mostly latency: the stores, a fence and an atomic.
PartTransfer part_transfer(const Kernel& kernel) {
  constexpr double kWriteCycles = 4500;
  constexpr double kReadCycles = 500;
  constexpr double kFloatCycles = 0.075;
  const double floats = real(kernel.tile.m) * kernel.tile.n;
  const double step = Geometry(kernel).tensor_step_cycles;
  return {.write_steps = (kWriteCycles + (kFloatCycles * floats)) / step,
          .read_steps = (kReadCycles + (kFloatCycles * floats)) / step};
}

gpu::TileCost tile_cost(const Plan& plan, const Problem& problem, const DeviceInfo& device) {
  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const Layout& layout = layout_of(candidate);
  gpu::TileCost cost{
      .launch_cycles = kLaunchCycles,
      .step_cycles = step_cycles(candidate, layout, problem) +
                     x_waiting_cycles(layout.geometry, problem) + crowding_cycles(plan, problem),
      .epilogue_cycles = store_cycles(candidate, layout, problem) + fusion_cycles(kernel, problem) +
                         reduction_cycles(candidate, layout.geometry, problem),
      .fixup_cycles = fixup_cycles(plan),
      .prefetched_cycles = kernel.is_grouped() ? 0.0 : kPrefetchedCycles,
      .wave_tiles = device.resident_clusters.at(candidate.cluster())};
  if (candidate.sharing_blocks > 1) {
    cost.launch_cycles += problem.has_fp8_weights() ? kPairLaunchCycles : kFloatPairLaunchCycles;
  } else if (candidate.reduces_apart && !problem.has_fp8_weights()) {
    cost.launch_cycles += kUnpairedPartsCycles;
  }
  if (kernel.scales_in_loop() && layout.scales.offsets > 1) {
    cost.launch_cycles += kLoopCopiesCycles;
    cost.step_cycles += kLoopCopiesStepCycles;
  }
  const ActQuant mode = problem.x_source.mode;
  if (kernel.producer_quantizes() && (mode == ActQuant::token || mode == ActQuant::tensor)) {
    cost.prologue_cycles = kAmaxValueCycles * real(problem.m() * problem.k());
  }

  cost.between_waves_cycles = cost.epilogue_cycles - hidden_cycles(layout);
  if (kernel.mainloop_quantizes()) {
    cost.wave_tiles = plan.blocks;
    const double cycles = resident_cycles(layout, problem);
    cost.launch_cycles += cycles;  // as memory idles meanwhile, once the stages are full
    if (plan.blocks % plan.schedule.tiles_m != 0) cost.between_waves_cycles += cycles;
  }
  if (kernel.is_pingpong()) {
    const double hidden = real(ceil_div(problem.k(), kernel.tile.k)) * cost.step_cycles;
    cost.between_waves_cycles = std::max(cost.epilogue_cycles - hidden, 0.0);
  }
  if (!plan.is_persistent) {
    if (is_fp8(kernel.x) && layout.geometry.warpgroups() > 1) {
      cost.step_cycles *= 1 + kSplitFp8StepShare;
    }
    cost.between_waves_cycles += kFreshWaveCycles;
    if (kernel.blocks_per_sm > 1 && plan.schedule.count() > cost.wave_tiles) {
      cost.wave_tiles *= kernel.blocks_per_sm;
      cost.step_cycles *= shared_sm_slowdown(kernel);
    }
  }
  return cost;
}

}  // namespace mirgemm::sm90
