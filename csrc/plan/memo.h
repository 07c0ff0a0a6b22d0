// Weighing every candidate takes longer than a launch, and a model repeats a handful of calls.
#pragma once

#include "plan/planner.h"

namespace mirgemm::plan {

// find() among all candidates, from this thread's recent answers if it has one.
std::optional<Plan> find_or_recall(const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::plan
