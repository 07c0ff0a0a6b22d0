// (Problem, DeviceInfo) -> Plan. The back ends' candidates are listed, filtered and scored; nothing
// here touches a device or the operands' data.
#pragma once

#include <optional>

#include "config/backend.h"
#include "plan/shortlist.h"

namespace mirgemm::plan {

// Why the candidate cannot run the problem, or null if it can.
const char* obstacle(const Candidate& candidate, const Problem& problem, const DeviceInfo& device);

// The cheapest plan, if any candidate can run the problem.
std::optional<Plan> find(const Problem& problem, const DeviceInfo& device,
                         const Shortlist& shortlist);

// The same for one weight. It throws only if a shortlist leaves out every kernel that could run.
Plan choose(const Problem& problem, const DeviceInfo& device, const Shortlist& shortlist);

// The instruction set for quantize and dequantize on a CPU.
CpuIsa choose_isa(const DeviceInfo& device, const Shortlist& shortlist);

// Such kernels differ in how they tile the output, and not in the bits that they give.
bool sum_alike(const Kernel& a, const Kernel& b);

// Whether x has to be quantized before the plan's kernel starts.
bool quantizes_first(const Problem& problem, const Plan& plan);

// Whether an FP8 x has to be dequantized before it starts.
bool widens_first(const Problem& problem, const Plan& plan);

}  // namespace mirgemm::plan
