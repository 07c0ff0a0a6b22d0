#include "plan/occupancy.h"

#include <algorithm>

#include "portable/layout.h"
#include "sm90/layout.h"

namespace mirgemm::plan {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kSmThreads = 2048;
constexpr int kSmRegisters = 64 * 1024;

// The most that a thread has. A Hopper kernel's launch bounds set this cap. Staying below it gains
// no block, as its stages fill the shared memory that it is allowed.
int registers(const Kernel& kernel) {
  if (!kernel.is_hopper()) return portable::sm90_registers(kernel);
  return kSmRegisters / (threads(kernel) * kernel.blocks_per_sm);
}

}  // namespace

int threads(const Kernel& kernel) { return kernel.warps * kWarpThreads; }

int h100_blocks_per_sm(const Kernel& kernel) {
  return std::min({kSmThreads / threads(kernel),
                   kSmRegisters / (threads(kernel) * registers(kernel)),
                   sm90::kSmSharedBytes / (shared_bytes(kernel) + sm90::kDriverSharedBytes)});
}

int64_t wave_tiles(const Plan& plan, const DeviceInfo& device, int blocks_per_sm) {
  const Candidate& candidate = plan.candidate;
  if (!candidate.kernel().is_hopper()) return int64_t{device.processors} * blocks_per_sm;
  const int64_t clusters = device.resident_clusters.at(candidate.cluster());
  return candidate.is_persistent() ? clusters : clusters * blocks_per_sm;
}

}  // namespace mirgemm::plan
