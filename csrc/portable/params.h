// The portable kernels' launch parameters.
#pragma once

#include <cstdint>

#include "cuda/scale_reader.h"
#include "plan/planner.h"

namespace mirgemm::portable {

struct Params {
  Params(const Problem& problem, const Plan& plan)
      : x(problem.x.values),
        w(problem.w.values),
        y(problem.y),
        m(static_cast<uint32_t>(problem.m())),
        n(static_cast<uint32_t>(problem.n())),
        k(static_cast<uint32_t>(problem.k())),
        schedule(plan.schedule),
        scales(problem),
        w_is_aligned(w.has_aligned_rows()),
        scales_hold_for_a_step(problem.scales_hold_for(plan.candidate.kernel().tile.k)) {}

  Matrix x;
  Matrix w;
  Output y;
  uint32_t m;
  uint32_t n;
  uint32_t k;
  TileSchedule schedule;
  gpu::Scales scales;
  bool w_is_aligned;
  bool scales_hold_for_a_step;
};

}  // namespace mirgemm::portable
