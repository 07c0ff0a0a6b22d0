#include "sm90/launch.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "config/cost.h"
#include "cuda/launch.h"
#include "sm90/epilogue/store.h"
#include "sm90/layout.h"
#include "sm90/params.h"
#include "sm90/reduce_parts.h"
#include "sm90/tensor_map.h"

namespace mirgemm::sm90 {
namespace {

OperandForm form_of(const Operand& operand) {
  return {.is_transposed = !operand.has_aligned_rows(), .is_batched = operand.batch_stride != 0};
}

// The rows in each of an operand's boxes, or 0 if it has no use for that one.
struct Boxes {
  int whole = 0;
  int half = 0;
  int edge = 0;
};

Boxes boxes_of(const Operand& operand, int tile_rows, bool is_shared, const Plan& plan) {
  const int64_t rows = operand.values.rows;
  const int whole = rows >= tile_rows ? tile_rows : 0;
  const bool is_halved = is_shared && plan.candidate.sharing_blocks > 1;
  return {.whole = !is_halved || plan.schedule.is_folded ? whole : 0,
          .half = is_halved ? whole / 2 : 0,
          .edge = static_cast<int>(rows % tile_rows)};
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
  const int box_cols = form.is_transposed ? panel_width(matrix.dtype) : kernel.tile.k;
  const int row_bytes = std::min(box_cols * bytes_of(matrix.dtype), kSwizzleBytes);
  OperandMaps maps{};
  if (boxes.whole > 0) maps.whole = map_swizzled_tiles(stack, boxes.whole, row_bytes);
  if (boxes.half > 0) maps.half = map_swizzled_tiles(stack, boxes.half, row_bytes);
  if (boxes.edge > 0) maps.edge = map_swizzled_tiles(stack, boxes.edge, row_bytes);
  return maps;
}

OperandMaps map_x(const Problem& problem, const Plan& plan) {
  const Kernel& kernel = plan.candidate.kernel();
  if (kernel.quantizes() || kernel.gathers()) return {};
  const Operand& x = problem.x;
  const Boxes boxes = kernel.is_grouped() ? Boxes{.whole = kernel.tile.m, .edge = kernel.tile.m / 2}
                                          : boxes_of(x, kernel.tile.m, kernel.swaps_ab(), plan);
  return map_operand(x, problem.batches, kernel, boxes);
}

OperandMaps map_w(const Problem& problem, const Plan& plan) {
  const Kernel& kernel = plan.candidate.kernel();
  if (kernel.aligns()) return {};
  return map_operand(problem.w, kernel.is_grouped() ? problem.routing.experts : problem.batches,
                     kernel, boxes_of(problem.w, kernel.out_cols(), !kernel.swaps_ab(), plan));
}

// For routed rows, this can only be likely.
bool reads_w_once(const Problem& problem, const Plan& plan) {
  const bool is_shared = problem.w.batch_stride == 0;
  if (problem.routing.exists()) {
    return !is_shared && plan.schedule.tiles_m <= std::ceil(likely_experts(problem));
  }
  return plan.schedule.tiles_m == 1 && (problem.batches == 1 || !is_shared);
}

std::optional<CUtensorMap> map_output(const Problem& problem, const Candidate& candidate) {
  if (choose_store(problem, candidate) != Store::tma) return std::nullopt;
  const Matrix y = problem.y_matrix();
  MatrixStack stack{.first = y, .count = problem.batches};
  if (stack.count > 1) stack.pitch_bytes = y.rows * y.pitch_bytes();
  return map_swizzled_tiles(stack, layout_of(candidate).epilogue.store_rows, kSwizzleBytes);
}

struct XScales {
  std::optional<CUtensorMap> map = std::nullopt;
  bool is_plain = false;
  ScaleOrder order = ScaleOrder::row_major;
};

// Whether there is a float32 to multiply by for each `cols` of K.
bool has_floats_along_k(const ScaleGrid& grid, int cols) {
  return grid.varies_along_k() && grid.dtype == DType::f32 && grid.block_cols == cols &&
         !grid.divides;
}

// The same, and one for each row.
bool has_a_float_for(const ScaleGrid& grid, int cols) {
  return has_floats_along_k(grid, cols) && grid.block_rows == 1;
}

// The scales of an operand that has some for each row, as a matrix.
Matrix scales_of(const Operand& operand) {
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
XScales x_scales_of(const Problem& problem, const Kernel& kernel) {
  const Tile& tile = kernel.tile;
  if (kernel.is_fine() || kernel.quantizes() || !has_a_float_for(problem.x.scale, tile.k))
    return {};
  const Matrix scales = scales_of(problem.x);
  XScales x{.is_plain = true};
  if (!kernel.swaps_ab() && scales.has_aligned_rows()) {
    x.map = map_plain_tiles({.first = scales}, tile.m, kScaleTileSteps);
  } else if (scales.row_stride == 1) {
    x.order = ScaleOrder::step_major;
    if (!kernel.swaps_ab() && scales.has_aligned_cols() && !problem.routing.exists()) {
      x.map = map_plain_tiles({.first = scales.transposed()}, kScaleTileSteps, tile.m);
    }
  }
  return x;
}

bool has_vectors(const Operand& x, const Kernel& kernel) {
  if (!kernel.is_fine() || !has_a_float_for(x.scale, kernel.chunk_k())) return false;
  const Matrix scales = scales_of(x);
  return scales.has_aligned_rows() && scales.cols * bytes_of(scales.dtype) % kVectorBytes == 0;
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

// About what memory could deliver between one kernel's last load and the next one's first. More
// would hold up a norm that runs in between. Where several tiles take the same weights, memory has
// less to do, and more mostly delays the start.
Prefetch prefetch_of(const Problem& problem, const Plan& plan) {
  const Kernel& kernel = plan.candidate.kernel();
  const int64_t bytes = problem.m() <= kernel.tile.m ? 5'000'000 : 2'000'000;
  const uint32_t stacked = kernel.swaps_ab() ? 1 : plan.candidate.sharing_blocks;
  const uint32_t turns = plan.schedule.raster_height;
  const int64_t tiles_of_w = 1 + ((plan.blocks - 1) / (int64_t{turns} * stacked));
  const int64_t step_bytes = tiles_of_w * kernel.tile.n * kernel.tile.k * bytes_of(kernel.w);
  return {.steps = static_cast<uint32_t>((bytes + (step_bytes / 2)) / step_bytes),
          .turns = turns,
          .turn_shift = stacked - 1};
}

// Drawing a tile takes a few thousand cycles, which only a tile of some length hides. Routed tiles
// differ in length, and so gain from it sooner.
bool needs_tile_counter(const Problem& problem, const Plan& plan) {
  constexpr int64_t kLeastSteps = 4;
  constexpr int64_t kLeastDenseWork = kLeastSteps * 128 * 256;
  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const bool can_draw = kernel.is_grouped() || layout_of(candidate).geometry.draws_tiles;
  if (!plan.is_persistent || !can_draw) return false;
  if (plan.stream_k.count(plan.schedule.count()) <= plan.blocks / candidate.cluster()) return false;
  const int64_t steps = ceil_div(problem.k(), kernel.tile.k);
  if (kernel.is_grouped()) return steps >= kLeastSteps;
  return plan.stream_k.parts > 1 || steps * kernel.tile.m * kernel.tile.n >= kLeastDenseWork;
}

int result_count(const Problem& problem) { return problem.fusion.is_gated ? 1 : problem.weights; }

auto first_columns(const Problem& problem, const Candidate& candidate) {
  std::array<uint32_t, kMostWeights - 1> columns{};
  columns.fill(UINT32_MAX);
  int64_t first = 0;
  for (int i = 0; i + 1 < result_count(problem); ++i) {
    first += ceil_div(problem.weight(i).w.values.rows, candidate.cluster_tile().n);
    columns.at(i) = static_cast<uint32_t>(first);
  }
  return columns;
}

SchedulerParams scheduler_params(const Problem& problem, const Plan& plan, Runtime& runtime) {
  const Candidate& candidate = plan.candidate;
  const Geometry& geometry = layout_of(candidate).geometry;
  const auto steps = static_cast<uint32_t>(ceil_div(problem.k(), geometry.tile.k));
  const auto tiles = static_cast<uint32_t>(plan.schedule.count());
  SchedulerParams params{.split = KSplit(steps, candidate.split_k),
                         .tiles = TileOrder(plan.schedule),
                         .fold = Fold(plan.schedule),
                         .first_columns = first_columns(problem, candidate),
                         .work = StreamKOrder(plan.stream_k, tiles, steps),
                         .routing = problem.routing};

  // One allocation holds the workspace, the parts' counters and the tile counter, in that order.
  const int64_t split_tiles = plan.stream_k.split_tiles * candidate.sharing_blocks;
  const int64_t floats = split_tiles * plan.stream_k.parts * geometry.tile.m * geometry.tile.n;
  const int64_t part_counters = split_tiles * geometry.warpgroups();
  const bool is_dynamic = needs_tile_counter(problem, plan);
  if (split_tiles == 0 && !is_dynamic) return params;
  params.workspace = static_cast<float*>(runtime.scratch(
      (floats * kFloatBytes) + ((part_counters + 1) * int64_t{sizeof(gpu::Counter)})));
  auto* const counters = reinterpret_cast<gpu::Counter*>(params.workspace + floats);
  if (!candidate.reduces_apart) params.part_counters = counters;
  if (is_dynamic) params.tile_counter = counters + part_counters;
  return params;
}

WeightParams weight_params(const Problem& problem) {
  return {.y = {.n = static_cast<uint32_t>(problem.n()), .has_map = false, .data = problem.y.data},
          .scales = OperandScales(problem.w),
          .bias = gpu::bias_reader(problem.bias, problem.n())};
}

Lines lines_of_block_scales(const Operand& w) {
  constexpr int64_t kMostBytes = 1 << 20;
  const ScaleGrid& grid = w.scale;
  if (!grid.varies_along_k()) return {};
  const Groups groups = groups_of(w);
  const int64_t last =
      ((groups.grid_rows() - 1) * grid.row_stride) + ((groups.grid_cols() - 1) * grid.col_stride);
  const int64_t bytes = (last + 1) * bytes_of(grid.dtype);
  return {.first = static_cast<const uint8_t*>(grid.data),
          .count = bytes > kMostBytes ? 0 : static_cast<uint32_t>(ceil_div(bytes, kLineBytes))};
}

// Adds the tensor maps of a weight, and what its epilogue needs.
void add_weight(Params& params, int index, const Problem& alone, const Plan& plan) {
  params.maps.w.at(index) = map_w(alone, plan);
  params.producer.w_rows.at(index) = static_cast<uint32_t>(alone.n());
  params.w_scale_lines.at(index) = lines_of_block_scales(alone.w);
  params.mainloop.w_is_plain &= has_floats_along_k(alone.w.scale, plan.candidate.kernel().tile.k);
  const bool has_result = index < static_cast<int>(params.results);
  if (const auto map = has_result ? map_output(alone, plan.candidate) : std::nullopt) {
    params.maps.y.at(index) = *map;
    params.weights.at(index).y.has_map = true;
  }
  const ScaleGrid scale = alone.w.scale.epilogue_part();
  const bool is_scaled = scale.data != nullptr;
  params.epilogue.has_scales |= is_scaled;
  params.epilogue.has_column_scales |=
      is_scaled && (scale.row_stride != 0 || alone.fusion.is_gated);
  params.epilogue.has_bias |= alone.bias.data != nullptr;
}

}  // namespace

void launch_gemm(const Problem& problem, const Plan& plan, Runtime& runtime) {
  const Candidate& candidate = plan.candidate;
  const Kernel& kernel = candidate.kernel();
  const Tile& tile = kernel.tile;
  const WeightParams first = weight_params(problem);
  const XScales x_scales = x_scales_of(problem, kernel);

  Params params{
      .maps = {.x = map_x(problem, plan),
               .x_scales = x_scales.map.value_or(CUtensorMap{}),
               .w = {},
               .y = {}},
      .m = static_cast<uint32_t>(problem.m()),
      .k = static_cast<uint32_t>(problem.k()),
      .results = static_cast<uint32_t>(result_count(problem)),
      .sharing_blocks = static_cast<uint32_t>(candidate.sharing_blocks),
      .cluster_blocks = static_cast<uint32_t>(candidate.cluster()),
      .producer = {.x_form = form_of(problem.x),
                   .w_form = form_of(problem.w),
                   .reads_w_once = reads_w_once(problem, plan),
                   .prefetch = prefetch_of(problem, plan),
                   .w_rows = {}},
      .mainloop = {.x_has_map = x_scales.map.has_value(),
                   .x_is_plain = x_scales.is_plain,
                   .w_is_plain = true,
                   .x_has_vectors = has_vectors(problem.x, kernel),
                   .x_order = x_scales.order,
                   .w_step_word = step_word_of(problem.w, tile)},
      .epilogue = {.y_type = problem.y.dtype,
                   .has_scales = problem.x.scale.epilogue_part().data != nullptr},
      .scheduler = scheduler_params(problem, plan, runtime),
      .x_scales = OperandScales(problem.x),
      .weights = {first, first, first},
      .sources = {.x = problem.x_source,
                  .w = problem.w.values,
                  .gathered_x = problem.x.values.row_data(0),
                  .gathered_pitch = static_cast<uint32_t>(problem.x.values.pitch_bytes())},
      .fusion = problem.fusion,
      .w_scale_lines = {}};
  add_weight(params, 0, problem, plan);
  for (int index = 1; index < problem.weights; ++index) {
    const Problem alone = problem.only(index);
    params.weights.at(index) = weight_params(alone);
    add_weight(params, index, alone, plan);
  }
  gpu::launch(plan, runtime, &params, /*starts_early=*/true);
  if (candidate.reduces_apart && plan.stream_k.parts > 1) {
    reduce_parts(problem, plan, params.scheduler, runtime);
  }
}

}  // namespace mirgemm::sm90
