// A plan's facts and reasons as JSON, with the fields of mirgemm.Plan.
#pragma once

#include <string>

#include "explain/copies.h"
#include "plan/planner.h"

namespace mirgemm::explain {

// A call that has been taken up to its launch.
struct Rehearsal {
  Problem problem;
  DeviceInfo device;
  Plan plan;
  int blocks_per_sm = 0;
  Copies copies;
};

std::string explanation_json(const Rehearsal& call, const plan::Shortlist& shortlist);

// For a call that needs no kernel.
std::string idle_explanation_json(const char* reason);

}  // namespace mirgemm::explain
