// The portable kernels' launch parameters.
#pragma once

#include <cstdint>

#include "config/backend.h"
#include "cuda/scale_reader.h"

namespace mirgemm::portable {

struct Params {
  Params(const Problem& problem, const Plan& plan)
      : x(problem.x),
        w(problem.w),
        y(problem.y),
        m(static_cast<uint32_t>(problem.m())),
        n(static_cast<uint32_t>(problem.n())),
        k(static_cast<uint32_t>(problem.k())),
        tiles(plan.schedule),
        routing(problem.routing),
        scales(problem),
        x_is_aligned(x.has_aligned_rows()),
        w_is_aligned(w.has_aligned_rows()),
        scales_hold_for_a_step(problem.scales_hold_for(plan.candidate.kernel().tile.k)) {}

  [[nodiscard]] MIRGEMM_HD int64_t y_index(uint32_t batch, uint32_t row, uint32_t col) const {
    return (((int64_t{batch} * m) + row) * n) + col;
  }

  Operand x;
  Operand w;
  Output y;
  uint32_t m;
  uint32_t n;
  uint32_t k;
  TileOrder<> tiles;
  Routing routing;
  gpu::Scales scales;
  bool x_is_aligned;
  bool w_is_aligned;
  bool scales_hold_for_a_step;
};

}  // namespace mirgemm::portable
