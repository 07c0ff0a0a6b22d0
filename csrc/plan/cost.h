// Estimates of a call's length. They only have to rank the candidates on one device.
#pragma once

#include "plan/planner.h"

namespace mirgemm::plan {

double cpu_cycles(const Kernel& kernel, const Problem& problem, const DeviceInfo& device);

// The two times that overlap in a GPU kernel, in cycles. The longer one bounds the call.
struct Load {
  double arithmetic;
  double memory;
};

Load gpu_load(const Plan& plan, const Problem& problem, const DeviceInfo& device);

// For a plan that is complete but for its cycles.
double gpu_cycles(const Plan& plan, const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::plan
