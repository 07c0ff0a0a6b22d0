// The constants are fitted to `python -m benchmarks candidates` on an H100, in cycles of 1.755 GHz.
#include <cmath>

#include "plan/cost.h"
#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

struct KernelCost {
  double k_step;  // of one tile, on one SM
  double tile;    // the rest of a tile, mostly its epilogue
  double launch;
};

KernelCost sm90_cost(const Kernel& kernel) {
  constexpr double kTensorCyclesPerColumn = 4;
  constexpr double kStepOverhead = 96;
  constexpr double kScaledStepOverhead = 70;
  constexpr double kCyclesPerSegment = 6.4;
  constexpr double kEpilogueCyclesPerColumn = 13.4;
  double step = (kTensorCyclesPerColumn * kernel.tile.n) + kStepOverhead;
  if (kernel.scaling == Scaling::k_loop) {
    step += kScaledStepOverhead + (kCyclesPerSegment * sm90::Layout(kernel).segments);
  }
  return {.k_step = step, .tile = kEpilogueCyclesPerColumn * kernel.tile.n, .launch = 5000};
}

KernelCost kernel_cost(const Kernel& kernel) {
  switch (kernel.family) {
    case Family::sm90: return sm90_cost(kernel);
    case Family::portable_mma:
      return {.k_step = kernel.scaling == Scaling::epilogue ? 2500.0 : 2300.0,
              .tile = 3000,
              .launch = 8000};
    case Family::portable_stream: return {.k_step = 215, .tile = 600, .launch = 8000};
    default: return {.k_step = 1500, .tile = 3000, .launch = 8000};
  }
}

// The larger of two times that overlap, and a little more when they are close.
double overlapped(double a, double b) {
  const auto fourth_power = [](double value) { return value * value * value * value; };
  return std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b)));
}

}  // namespace

double gpu_cycles(const Plan& plan, const Problem& problem, const DeviceInfo& device) {
  // The GPU is power-limited, so a wave that leaves SMs idle runs the others a little faster.
  constexpr double kIdleSmRefund = 0.15;
  // Reads from L2 overlap the arithmetic, but cost power and so clock speed.
  constexpr double kL2BytesPerLostCycle = 47000;

  const Kernel& kernel = plan.candidate.kernel();
  const KernelCost cost = kernel_cost(kernel);
  const auto real = [](int64_t value) { return static_cast<double>(value); };

  const int64_t tiles =
      int64_t{plan.schedule.tiles_m} * plan.schedule.tiles_n * plan.candidate.cluster;
  const double waves = std::lerp(real(ceil_div(tiles, device.processors)),
                                 real(tiles) / device.processors, kIdleSmRefund);
  const double arithmetic =
      waves * ((real(ceil_div(problem.k(), kernel.tile.k)) * cost.k_step) + cost.tile);

  const double x_bytes = real(problem.m() * problem.k()) * bytes_of(problem.x.values.dtype);
  const double w_bytes = real(problem.n() * problem.k());
  const double y_bytes = real(problem.m() * problem.n()) * bytes_of(problem.y.dtype);
  const double memory = (x_bytes + w_bytes + y_bytes) / device.memory_bytes_per_cycle;
  const double l2_bytes = (x_bytes * plan.schedule.tiles_n) + (w_bytes * plan.schedule.tiles_m);

  return cost.launch + overlapped(arithmetic, memory) + (l2_bytes / kL2BytesPerLostCycle);
}

}  // namespace mirgemm::plan
