// The second kernel of a stream-K product whose parts only write their accumulators.
#pragma once

#include "config/backend.h"
#include "sm90/params.h"

namespace mirgemm::sm90 {

void reduce_parts(const Problem& problem, const Plan& plan, const SchedulerParams& scheduler,
                  const Runtime& runtime);

}  // namespace mirgemm::sm90
