// The portable kernels' launch parameters.
#pragma once

#include <cstdint>

#include "config/backend.h"
#include "cuda/scale_reader.h"

namespace mirgemm::portable {

// What belongs to the product of x with one weight.
struct Product {
  Product(const Problem& problem, const Kernel& kernel)
      : w(problem.w),
        scales(problem),
        w_is_aligned(w.has_aligned_rows()),
        scales_hold_for_a_step(problem.scales_hold_for(kernel.tile.k)) {}

  Operand w;
  gpu::Scales scales;
  bool w_is_aligned;
  bool scales_hold_for_a_step;
};

struct Params {
  Params(const Problem& problem, const Plan& plan)
      : x(problem.x),
        y(problem.y),
        m(static_cast<uint32_t>(problem.m())),
        n(static_cast<uint32_t>(problem.n())),
        k(static_cast<uint32_t>(problem.k())),
        tiles(plan.schedule),
        routing(problem.routing),
        x_is_aligned(x.has_aligned_rows()),
        products{{problem, plan.candidate.kernel()},
                 {problem.only(problem.weights - 1), plan.candidate.kernel()}},
        fusion(problem.fusion) {}

  [[nodiscard]] MIRGEMM_HD const Product& product() const { return products[0]; }

  [[nodiscard]] MIRGEMM_HD int64_t y_index(uint32_t batch, uint32_t row, uint32_t col) const {
    return (((int64_t{batch} * m) + row) * n) + col;
  }

  Operand x;
  Output y;
  uint32_t m;
  uint32_t n;
  uint32_t k;
  TileOrder<> tiles;
  Routing routing;
  bool x_is_aligned;
  Product products[2];  // NOLINT(*-avoid-c-arrays): only a gated kernel reads the second
  Fusion fusion;
};

}  // namespace mirgemm::portable
