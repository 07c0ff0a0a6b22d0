// What keeps a call from a faster kernel, found by planning the call again with changes.
#pragma once

#include <string>
#include <vector>

#include "core/device.h"
#include "core/problem.h"

namespace mirgemm::explain {

// Each change that is worth making, and after each group of them the kernel that would then run.
std::vector<std::string> advice(const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::explain
