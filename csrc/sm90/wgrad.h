// A weight's gradient on Hopper, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"
#include "core/runtime.h"
#include "core/tile_schedule.h"
#include "core/wgrad.h"

namespace mirgemm::sm90 {

// A pair of blocks takes two tiles, one above the other.
inline constexpr int kWgradPair = 2;
inline constexpr int kWgradTileM = 128;
inline constexpr int kWgradTileN = 256;

inline TileSchedule wgrad_schedule(const WgradProblem& problem) {
  return TileSchedule::cover(problem.n(), problem.k(), kWgradPair * kWgradTileM, kWgradTileN,
                             problem.experts());
}

inline bool can_run_wgrad(const DeviceInfo& device) {
  return device.runs_sm90 && device.resident_clusters[kWgradPair] > 0;
}

// For a dense problem with block scales, to be weighed against a Plan's.
inline double wgrad_cycles(const WgradProblem& problem, const DeviceInfo& device) {
  constexpr int64_t kLaunchCycles = 4000;
  constexpr int64_t kTileCycles = 2000;
  constexpr int64_t kStepCycles = 1500;
  const int64_t waves =
      ceil_div(wgrad_schedule(problem).count(), device.resident_clusters[kWgradPair]);
  const int64_t steps = ceil_div(problem.columns(), kStepRows);
  return static_cast<double>(kLaunchCycles + (waves * (kTileCycles + (steps * kStepCycles))));
}

// The rows of y must be aligned.
void wgrad(const WgradProblem& problem, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::sm90
