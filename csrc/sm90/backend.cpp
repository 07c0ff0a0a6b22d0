#include "sm90/backend.h"

#include <optional>
#include <utility>

#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/tensor_map.h"

namespace mirgemm::sm90 {
namespace {

OperandMaps map_operand(const Matrix& matrix, int tile_rows, int sharing_blocks) {
  const auto edge_rows = static_cast<int>(matrix.rows % tile_rows);
  OperandMaps maps{};
  if (matrix.rows >= tile_rows) maps.whole = map_swizzled_tiles(matrix, tile_rows / sharing_blocks);
  if (edge_rows > 0) maps.edge = map_swizzled_tiles(matrix, edge_rows);
  return maps;
}

std::optional<CUtensorMap> map_output(const Problem& problem) {
  const Matrix y{.data = problem.y.data,
                 .dtype = problem.y.dtype,
                 .rows = problem.m(),
                 .cols = problem.n(),
                 .row_stride = problem.n(),
                 .col_stride = 1};
  if (!y.has_aligned_rows()) return std::nullopt;
  return map_swizzled_tiles(y, kAtomRows);
}

struct SlabMap {
  std::optional<CUtensorMap> map = std::nullopt;
  SlabOrder order = SlabOrder::row_major;
};

// TMA can fetch the scales of x if there is a float32 for each row and K step, in aligned rows or
// in aligned columns.
SlabMap map_x_scales(const Problem& problem, const Tile& tile) {
  const ScaleGrid& grid = problem.x.scale;
  if (grid.dtype != DType::f32 || grid.block_rows != 1 || grid.block_cols != tile.k) return {};
  Matrix cells{.data = grid.data,
               .dtype = grid.dtype,
               .rows = problem.m(),
               .cols = ceil_div(problem.k(), tile.k),
               .row_stride = grid.row_stride,
               .col_stride = grid.col_stride};
  if (cells.has_aligned_rows()) return {.map = map_plain_tiles(cells, tile.m, kSlabSteps)};
  std::swap(cells.rows, cells.cols);
  std::swap(cells.row_stride, cells.col_stride);
  if (!cells.has_aligned_rows()) return {};
  return {.map = map_plain_tiles(cells, kSlabSteps, tile.m), .order = SlabOrder::step_major};
}

}  // namespace

void fp8_mm(const Problem& problem, const Plan& plan, const Runtime& runtime) {
  const Kernel& kernel = plan.candidate.kernel();
  const int cluster = plan.candidate.cluster;
  const std::optional<CUtensorMap> y_map = map_output(problem);
  const SlabMap x_scales = map_x_scales(problem, kernel.tile);

  const Params params{.x_maps = map_operand(problem.x.values, kernel.tile.m, 1),
                      .w_maps = map_operand(problem.w.values, kernel.tile.n, cluster),
                      .y_map = y_map.value_or(CUtensorMap{}),
                      .x_scale_map = x_scales.map.value_or(CUtensorMap{}),
                      .y_has_map = y_map.has_value(),
                      .x_scale_has_map = x_scales.map.has_value(),
                      .x_slab_order = x_scales.order,
                      .m = static_cast<uint32_t>(problem.m()),
                      .n = static_cast<uint32_t>(problem.n()),
                      .k_steps = static_cast<uint32_t>(ceil_div(problem.k(), kernel.tile.k)),
                      .schedule = plan.schedule,
                      .cluster_blocks = static_cast<uint32_t>(cluster),
                      .scales = gpu::Scales(problem),
                      .y = problem.y};
  if (kernel.scaling == Scaling::epilogue) {
    launch<Scaling::epilogue>(params, plan, runtime);
  } else {
    launch<Scaling::k_loop>(params, plan, runtime);
  }
}

}  // namespace mirgemm::sm90
