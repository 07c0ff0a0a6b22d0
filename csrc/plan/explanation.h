// A plan's facts and reasons as JSON, with the fields of mirgemm.Plan.
#pragma once

#include <string>

#include "plan/copies.h"
#include "plan/planner.h"

namespace mirgemm::plan {

// A call that has been taken up to its launch.
struct Rehearsal {
  Problem problem;
  DeviceInfo device;
  Plan plan;
  int blocks_per_sm = 0;
  Copies copies;
};

std::string explanation_json(const Rehearsal& call, const Shortlist& shortlist);

// For an output without elements.
std::string empty_explanation_json();

}  // namespace mirgemm::plan
