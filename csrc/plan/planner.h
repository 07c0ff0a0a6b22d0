// (Problem, DeviceInfo) -> Plan. Candidates are listed, filtered and scored; nothing here touches
// a device or the operands' data.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/problem.h"
#include "core/tile_schedule.h"
#include "plan/candidate.h"
#include "plan/shortlist.h"

namespace mirgemm {

struct Plan {
  Candidate candidate;
  TileSchedule schedule;  // over the tiles of whole clusters; with a routing, only an estimate
  int64_t blocks = 0;
  double cycles = 0;  // estimated
};

namespace plan {

// Why the candidate cannot run the problem, or null if it can. With invariant sums it never depends
// on M.
const char* obstacle(const Candidate& candidate, const Problem& problem, const DeviceInfo& device);

// For a candidate without an obstacle.
Plan lay_out(const Candidate& candidate, const Problem& problem, const DeviceInfo& device);

// The cheapest plan. It throws only if a shortlist leaves out every kernel that could run.
Plan choose(const Problem& problem, const DeviceInfo& device, const Shortlist& shortlist);

// The instruction set for quantize and dequantize on a CPU.
CpuIsa choose_isa(const DeviceInfo& device, const Shortlist& shortlist);

// How many experts get rows, if each row finds its expert at random.
double likely_experts(const Problem& problem);

// Such kernels differ in how they tile the output, and not in the bits that they give.
bool sum_alike(const Kernel& a, const Kernel& b);

// Whether x has to be quantized before the plan's kernel starts.
bool quantizes_first(const Problem& problem, const Plan& plan);

// Whether an FP8 x has to be dequantized for a kernel that has no obstacle.
bool widens_first(const Problem& problem, const Kernel& kernel);

// Shared memory of one block.
int shared_bytes(const Kernel& kernel);

// Of its pipeline, or 0.
int stages(const Kernel& kernel);

}  // namespace plan
}  // namespace mirgemm
