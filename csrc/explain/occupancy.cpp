#include "explain/occupancy.h"

#include <algorithm>

#include "sm90/layout.h"

namespace mirgemm::explain {

int likely_blocks_per_sm(const Candidate& candidate, const DeviceInfo& device) {
  const Resources block = candidate.backend->resources(candidate);
  const int sm_shared_bytes = device.shared_bytes_per_block + sm90::kDriverSharedBytes;
  return std::min(sm90::kSmRegisters / (block.threads * block.registers),
                  sm_shared_bytes / (block.shared_bytes + sm90::kDriverSharedBytes));
}

int64_t wave_tiles(const Plan& plan, const DeviceInfo& device, int blocks_per_sm) {
  if (!plan.candidate.kernel().is_hopper()) return int64_t{device.processors} * blocks_per_sm;
  const int64_t clusters = device.resident_clusters.at(plan.candidate.cluster());
  return plan.is_persistent ? clusters : clusters * blocks_per_sm;
}

}  // namespace mirgemm::explain
