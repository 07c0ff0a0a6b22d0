#include "sm90/backend.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "cuda/counter.h"
#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/store.h"
#include "sm90/tensor_map.h"

namespace mirgemm::sm90 {
namespace {

OperandForm form_of(const Operand& operand) {
  return {.is_transposed = !operand.has_aligned_rows(), .is_batched = operand.batch_stride != 0};
}

// The rows in each of an operand's two boxes, or 0 if it has no use for that one.
struct Boxes {
  int whole = 0;
  int edge = 0;
};

Boxes boxes_of(const Operand& operand, int tile_rows, int loaded_rows) {
  const int64_t rows = operand.values.rows;
  return {.whole = rows >= tile_rows ? loaded_rows : 0, .edge = static_cast<int>(rows % tile_rows)};
}

OperandMaps map_operand(const Operand& operand, int64_t matrices, const Kernel& kernel,
                        Boxes boxes) {
  const OperandForm form = form_of(operand);
  const Matrix& matrix = operand.values;
  MatrixStack stack{.first = form.is_transposed ? matrix.transposed() : matrix,
                    .rounds_to_tf32 = kernel.rounds_to_tf32()};
  if (form.is_batched) {
    stack.count = matrices;
    stack.pitch_bytes = operand.batch_bytes();
  }
  if (form.is_transposed) boxes = {.whole = kernel.tile.k};
  const int row_bytes = std::min(kernel.tile.k * bytes_of(matrix.dtype), kSwizzleBytes);
  OperandMaps maps{};
  if (boxes.whole > 0) maps.whole = map_swizzled_tiles(stack, boxes.whole, row_bytes);
  if (boxes.edge > 0) maps.edge = map_swizzled_tiles(stack, boxes.edge, row_bytes);
  return maps;
}

OperandMaps map_x(const Problem& problem, const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.quantizes) return {};
  const Boxes boxes = kernel.grouped
                          ? Boxes{.whole = kernel.tile.m, .edge = kernel.tile.m / 2}
                          : boxes_of(problem.x, kernel.tile.m, candidate.loaded_tile().m);
  return map_operand(problem.x, problem.batches, kernel, boxes);
}

OperandMaps map_w(const Problem& problem, const Candidate& candidate) {
  const Kernel& kernel = candidate.kernel();
  if (kernel.aligns) return {};
  return map_operand(problem.w, kernel.grouped ? problem.routing.experts : problem.batches, kernel,
                     boxes_of(problem.w, kernel.tile.n, candidate.loaded_tile().n));
}

// For routed rows, this can only be likely.
bool reads_w_once(const Problem& problem, const Plan& plan) {
  const bool is_shared = problem.w.batch_stride == 0;
  if (problem.routing.exists()) {
    return !is_shared && plan.schedule.tiles_m <= std::ceil(plan::likely_experts(problem));
  }
  return plan.schedule.tiles_m == 1 && (problem.batches == 1 || !is_shared);
}

std::optional<CUtensorMap> map_output(const Problem& problem, const Candidate& candidate,
                                      const Layout& layout) {
  if (choose_store(problem, candidate, layout) != Store::tma) return std::nullopt;
  const Matrix y = output_matrix(problem);
  MatrixStack stack{.first = y, .count = problem.batches};
  if (stack.count > 1) stack.pitch_bytes = y.rows * y.pitch_bytes();
  return map_swizzled_tiles(stack, layout.store_rows, kSwizzleBytes);
}

struct SlabMap {
  std::optional<CUtensorMap> map = std::nullopt;
  SlabOrder order = SlabOrder::row_major;
};

// In each row, and for each `cols` of its values.
bool has_a_float_for(const ScaleGrid& grid, int cols) {
  return grid.dtype == DType::f32 && grid.block_rows == 1 && grid.block_cols == cols;
}

// Of an operand with scales in each row.
Matrix cells_of(const Operand& operand) {
  const ScaleGrid& grid = operand.scale;
  return {.data = grid.data,
          .dtype = grid.dtype,
          .rows = operand.values.rows,
          .cols = ceil_div(operand.values.cols, grid.block_cols),
          .row_stride = grid.row_stride,
          .col_stride = grid.col_stride};
}

// TMA can fetch the scales of x if there is a float32 for each row and K step, in aligned rows or
// in aligned columns. A box must start on a vector boundary, which in a column an expert may not.
SlabMap map_x_scales(const Problem& problem, const Tile& tile) {
  if (!has_a_float_for(problem.x.scale, tile.k)) return {};
  const Matrix cells = cells_of(problem.x);
  if (cells.has_aligned_rows()) {
    return {.map = map_plain_tiles({.first = cells}, tile.m, kScaleTileSteps)};
  }
  if (!cells.has_aligned_cols() || problem.routing.exists()) return {};
  return {.map = map_plain_tiles({.first = cells.transposed()}, kScaleTileSteps, tile.m),
          .order = SlabOrder::step_major};
}

bool has_vectors(const Operand& x, const Kernel& kernel) {
  if (!kernel.is_fine() || !x.scale.varies_along_k()) return false;
  if (!has_a_float_for(x.scale, kernel.chunk_k())) return false;
  const Matrix cells = cells_of(x);
  return cells.has_aligned_rows() && cells.cols * bytes_of(cells.dtype) % kVectorBytes == 0;
}

StepWord step_word_of(const Operand& operand, const Tile& tile) {
  constexpr int kWordBytes = 4;
  const ScaleGrid& grid = operand.scale;
  if (!grid.varies_along_k() || grid.divides) return StepWord::none;
  if (grid.dtype == DType::f32 && grid.block_cols % tile.k == 0) return StepWord::one_f32;
  const bool is_packed = grid.dtype == DType::e8m0 && grid.block_cols == tile.k / kWordBytes &&
                         operand.values.cols % tile.k == 0 && grid.col_stride == 1 &&
                         grid.row_stride % kWordBytes == 0 && is_aligned(grid.data, kWordBytes);
  return is_packed ? StepWord::four_e8m0 : StepWord::none;
}

// About what memory could deliver between one kernel's last load and the next one's first. Where
// several tiles take the same weights, memory has less to do and a prefetch mostly delays the
// start.
uint32_t prefetch_steps(const Plan& plan) {
  constexpr int64_t kBytes = 6'000'000;
  const Kernel& kernel = plan.candidate.kernel();
  const int64_t bytes = kBytes / (int64_t{plan.schedule.tiles_m} * plan.candidate.sharing_blocks);
  const int64_t step_bytes = plan.blocks * kernel.tile.n * kernel.tile.k * bytes_of(kernel.w);
  return static_cast<uint32_t>((bytes + (step_bytes / 2)) / step_bytes);
}

// Clearing the counter takes a launch of its own, which only a long call makes up for.
bool deals_on_demand(const Plan& plan) {
  constexpr double kLongCallCycles = 80'000;
  return plan.candidate.kernel().grouped && plan.cycles > kLongCallCycles;
}

// Visits the translation unit that holds a kernel.
template <typename Visit>
auto visit_unit(const Kernel& kernel, const Visit& visit) {
  using enum Scaling;
  if (kernel.family == Family::sm90) {
    if (kernel.scaling == none) return visit(Unit<Family::sm90, none>{});
    if (kernel.scaling == epilogue) return visit(Unit<Family::sm90, epilogue>{});
    return visit(Unit<Family::sm90, k_loop>{});
  }
  if (kernel.scaling == none) return visit(Unit<Family::sm90_swap_ab, none>{});
  if (kernel.scaling == epilogue) return visit(Unit<Family::sm90_swap_ab, epilogue>{});
  if (kernel.scaling == k_loop) return visit(Unit<Family::sm90_swap_ab, k_loop>{});
  return visit(Unit<Family::sm90_swap_ab, operand>{});
}

}  // namespace

void multiply(const Problem& problem, const Plan& plan, Runtime& runtime) {
  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const Tile& tile = kernel.tile;
  const Layout layout(kernel);
  const std::optional<CUtensorMap> y_map = map_output(problem, candidate, layout);
  const SlabMap x_scales =
      layout.swaps_ab || kernel.is_fine() ? SlabMap{} : map_x_scales(problem, tile);

  const Params params{
      .x_maps = map_x(problem, candidate),
      .w_maps = map_w(problem, candidate),
      .y_map = y_map.value_or(CUtensorMap{}),
      .x_scale_map = x_scales.map.value_or(CUtensorMap{}),
      .x_form = form_of(problem.x),
      .w_form = form_of(problem.w),
      .y_has_map = y_map.has_value(),
      .x_scale_has_map = x_scales.map.has_value(),
      .x_scale_has_vectors = has_vectors(problem.x, kernel),
      .x_slab_order = x_scales.order,
      .w_step_word = step_word_of(problem.w, tile),
      .m = static_cast<uint32_t>(problem.m()),
      .n = static_cast<uint32_t>(problem.n()),
      .k = static_cast<uint32_t>(problem.k()),
      .split = KSplit(static_cast<uint32_t>(ceil_div(problem.k(), tile.k)), candidate.split_k),
      .tiles = TileOrder(plan.schedule),
      .routing = problem.routing,
      .tile_counter = deals_on_demand(plan) ? gpu::new_counter(runtime) : nullptr,
      .sharing_blocks = static_cast<uint32_t>(candidate.sharing_blocks),
      .prefetch_steps = prefetch_steps(plan),
      .reads_w_once = reads_w_once(problem, plan),
      .scales = gpu::Scales(problem),
      .x_source = problem.x_source,
      .w = problem.w.values,
      .y = problem.y};
  visit_unit(kernel, [&](auto unit) { unit.launch(params, plan, runtime); });
}

int blocks_per_sm(int kernel_id) {
  return visit_unit(kKernels.at(kernel_id),
                    [&](auto unit) { return unit.blocks_per_sm(kernel_id); });
}

}  // namespace mirgemm::sm90
