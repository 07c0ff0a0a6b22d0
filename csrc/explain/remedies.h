// Changes that a user could make to a call. They are only proposals: advice.h asks the planner
// which of them let a faster kernel run.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/problem.h"

namespace mirgemm::explain {

struct Remedy {
  std::string advice;  // what is in the way, and what to do about it
  std::function<void(Problem&)> apply;
};

// Those that leave the result as it is come first, and those that cost the most accuracy last.
std::vector<Remedy> remedies(const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::explain
