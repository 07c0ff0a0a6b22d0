#include "cuda/family.h"

#include <algorithm>
#include <cmath>

#include "config/cost.h"

namespace mirgemm::gpu {
namespace {

// The rows of tiles in a grouped product: at most, and if rows find their experts at random.
int64_t most_tile_rows(const Problem& problem, int tile_m) {
  const int64_t experts = std::min(problem.routing.experts, problem.m());
  return (problem.m() + (experts * (tile_m - 1))) / tile_m;
}

int64_t likely_tile_rows(const Problem& problem, int tile_m) {
  const double experts = likely_experts(problem);
  const double rows = std::max(experts, (real(problem.m()) / tile_m) + (experts / 2));
  return std::min<int64_t>(std::llround(rows), most_tile_rows(problem, tile_m));
}

}  // namespace

const char* tensor_core_obstacle(const Kernel& kernel, const Problem& problem, DType x) {
  if (kernel.x != x || kernel.w != problem.w.values.dtype) {
    return "compiled for other operand types";
  }
  if (kernel.rounds_to_tf32() && problem.precision != Precision::tf32) return "rounds to TF32";
  if (problem.k() == 0) return "K is 0";
  if (kernel.scaling == Scaling::epilogue && problem.scales_vary_along_k()) {
    return "scales vary along K";
  }
  return nullptr;
}

const char* fusion_obstacle(const Kernel& kernel, const Problem& problem) {
  if (!problem.is_fused()) return "takes only fused products";
  if (kernel.is_gated() != problem.fusion.is_gated) {
    return kernel.is_gated() ? "takes only gated products" : "takes no gated products";
  }
  // Whether a call is fused depends on M, and changes its last bits.
  if (problem.accum == Accum::invariant) return kNotInvariant;
  if (is_fp8(problem.y.dtype) &&
      (kernel.out_cols() % kFusedGroup != 0 || problem.n() % kFusedGroup != 0)) {
    return "quantizes only whole groups of y";
  }
  return nullptr;
}

Plan cover_with_tiles(const Candidate& candidate, const Problem& problem) {
  const Tile tile = candidate.cluster_tile();
  Plan plan{
      .candidate = candidate,
      .schedule = TileSchedule::cover(problem.m(), problem.n(), tile.m, tile.n, problem.batches)};
  for (int index = 1; index < problem.weights && !candidate.kernel().is_gated(); ++index) {
    plan.schedule.tiles_n += ceil_div(problem.weight(index).w.values.rows, tile.n);
  }
  int64_t clusters = plan.schedule.count();
  if (problem.routing.exists()) {
    plan.schedule.tiles_m = static_cast<uint32_t>(likely_tile_rows(problem, tile.m));
    clusters = most_tile_rows(problem, tile.m) * plan.schedule.tiles_n;
  }
  plan.blocks = clusters * candidate.cluster();
  return plan;
}

}  // namespace mirgemm::gpu
