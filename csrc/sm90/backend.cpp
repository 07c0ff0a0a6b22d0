#include "sm90/backend.h"

#include <optional>

#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/store.h"
#include "sm90/tensor_map.h"

namespace mirgemm::sm90 {
namespace {

OperandMaps map_operand(const Matrix& matrix, int tile_rows, int row_bytes, int sharing_blocks) {
  const auto edge_rows = static_cast<int>(matrix.rows % tile_rows);
  OperandMaps maps{};
  if (matrix.rows >= tile_rows) {
    maps.whole = map_swizzled_tiles(matrix, tile_rows / sharing_blocks, row_bytes);
  }
  if (edge_rows > 0) maps.edge = map_swizzled_tiles(matrix, edge_rows, row_bytes);
  return maps;
}

std::optional<CUtensorMap> map_output(const Problem& problem, const Candidate& candidate,
                                      const Layout& layout) {
  if (choose_store(problem, candidate, layout) != Store::tma) return std::nullopt;
  const int rows = layout.is_swapped ? candidate.kernel().tile.m : kAtomRows;
  return map_swizzled_tiles(output_matrix(problem), rows, kSwizzleBytes);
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
  const Matrix cells{.data = grid.data,
                     .dtype = grid.dtype,
                     .rows = problem.m(),
                     .cols = ceil_div(problem.k(), tile.k),
                     .row_stride = grid.row_stride,
                     .col_stride = grid.col_stride};
  if (cells.has_aligned_rows()) return {.map = map_plain_tiles(cells, tile.m, kSlabSteps)};
  if (!cells.transposed().has_aligned_rows()) return {};
  return {.map = map_plain_tiles(cells.transposed(), kSlabSteps, tile.m),
          .order = SlabOrder::step_major};
}

// About what memory could deliver between one kernel's last load and the next one's first. Where
// several tiles take the same weights, memory has less to do and a prefetch mostly delays the
// start.
uint32_t prefetch_steps(const Plan& plan) {
  constexpr int64_t kBytes = 6'000'000;
  const Tile& tile = plan.candidate.kernel().tile;
  const int64_t bytes = kBytes / (int64_t{plan.schedule.tiles_m} * plan.candidate.sharing_blocks);
  const int64_t step_bytes = plan.blocks * tile.n * tile.k;
  return static_cast<uint32_t>((bytes + (step_bytes / 2)) / step_bytes);
}

// Visits the translation unit that holds a kernel.
template <typename Visit>
auto visit_unit(const Kernel& kernel, const Visit& visit) {
  using enum Scaling;
  if (kernel.family == Family::sm90) {
    if (kernel.scaling == epilogue) return visit(Unit<Family::sm90, epilogue>{});
    return visit(Unit<Family::sm90, k_loop>{});
  }
  if (kernel.scaling == epilogue) return visit(Unit<Family::sm90_swapped, epilogue>{});
  if (kernel.scaling == k_loop) return visit(Unit<Family::sm90_swapped, k_loop>{});
  return visit(Unit<Family::sm90_swapped, operand>{});
}

}  // namespace

void multiply(const Problem& problem, const Plan& plan, const Runtime& runtime) {
  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const Tile& tile = kernel.tile;
  const Layout layout(kernel);
  const int x_sharing = layout.is_swapped ? candidate.sharing_blocks : 1;
  const int w_sharing = layout.is_swapped ? 1 : candidate.sharing_blocks;
  const std::optional<CUtensorMap> y_map = map_output(problem, candidate, layout);
  const SlabMap x_scales = layout.is_swapped ? SlabMap{} : map_x_scales(problem, tile);

  const Params params{
      .x_maps = kernel.quantizes ? OperandMaps{}
                                 : map_operand(problem.x.values, tile.m, kSwizzleBytes, x_sharing),
      .w_maps = map_operand(problem.w.values, tile.n, tile.k, w_sharing),
      .y_map = y_map.value_or(CUtensorMap{}),
      .x_scale_map = x_scales.map.value_or(CUtensorMap{}),
      .y_has_map = y_map.has_value(),
      .x_scale_has_map = x_scales.map.has_value(),
      .x_slab_order = x_scales.order,
      .m = static_cast<uint32_t>(problem.m()),
      .n = static_cast<uint32_t>(problem.n()),
      .split = KSplit(static_cast<uint32_t>(ceil_div(problem.k(), tile.k)), candidate.split_k),
      .schedule = plan.schedule,
      .sharing_blocks = static_cast<uint32_t>(candidate.sharing_blocks),
      .prefetch_steps = prefetch_steps(plan),
      .reads_w_once = plan.schedule.tiles_m == 1,
      .scales = gpu::Scales(problem),
      .x_source = problem.x_source,
      .y = problem.y};
  visit_unit(kernel, [&](auto unit) { unit.launch(params, plan, runtime); });
}

int blocks_per_sm(int kernel_id) {
  return visit_unit(kKernels.at(kernel_id),
                    [&](auto unit) { return unit.blocks_per_sm(kernel_id); });
}

}  // namespace mirgemm::sm90
