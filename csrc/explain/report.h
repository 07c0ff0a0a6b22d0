// The catalogue and the planner's verdicts as JSON, for mirgemm._kernels.
#pragma once

#include <string>

#include "plan/planner.h"

namespace mirgemm::explain {

std::string catalogue_json();
std::string plan_json(const Problem& problem, const DeviceInfo& device,
                      const plan::Shortlist& shortlist);

// An empty output needs no kernel.
std::string empty_plan_json();

}  // namespace mirgemm::explain
