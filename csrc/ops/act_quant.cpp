#include "ops/act_quant.h"

#include <algorithm>

#include "ops/quantize.h"
#include "ops/scales.h"

namespace mirgemm::ops {
namespace {

constexpr int64_t kDefaultGroupWidth = 128;

int64_t group_width(const Fp8MmArguments& args) {
  if (args.x_block) return args.x_block->back();
  return args.w_block ? args.w_block->back() : kDefaultGroupWidth;
}

// Rows or columns of scales are aligned, so that TMA can fetch them. Where rows would be so short
// that several share a line, all SMs would ask L2 for the same few lines over and over.
ScaleGrid group_scales(const Call& call, const Fp8MmArguments& args, const Matrix& x) {
  constexpr int64_t kVectorScales = kVectorBytes / sizeof(float);
  constexpr int64_t kLineScales = 32;
  constexpr int64_t kFewGroups = 8;
  const int64_t width = group_width(args);
  const int64_t groups = ceil_div(x.cols, width);
  const bool is_fine =
      width != kDefaultGroupWidth || (args.w_block && args.w_block->front() < kDefaultGroupWidth);
  const bool by_columns =
      call.device().runs_sm90 && !args.is_grouped() && !is_fine && groups <= kFewGroups;
  return {.block_rows = 1,
          .block_cols = static_cast<int32_t>(width),
          .row_stride = by_columns ? 1 : round_up(groups, kVectorScales),
          .col_stride = by_columns ? round_up(x.rows, kLineScales) : 1};
}

}  // namespace

void describe_quantized_x(Call& call, const Fp8MmArguments& args, const Matrix& source,
                          Problem& problem) {
  // A group that spans its row is a token.
  const bool spans_row = args.act_quant == ActQuant::group && group_width(args) >= source.cols;
  const ActQuant mode = spans_row ? ActQuant::token : args.act_quant;
  problem.x_source = {.mode = mode,
                      .values = source,
                      .rule = scale_rule(DType::e4m3, args.act_pow2, args.act_amax_limit)};

  // Its rows are aligned, so that TMA can fetch them.
  problem.x.values = {.dtype = DType::e4m3,
                      .rows = source.rows,
                      .cols = source.cols,
                      .row_stride = round_up(source.cols, kVectorBytes),
                      .col_stride = 1};
  if (mode == ActQuant::token) {
    problem.x.scale = {.block_rows = 1, .row_stride = 1};
  } else if (mode == ActQuant::group) {
    problem.x.scale = group_scales(call, args, source);
  } else if (mode == ActQuant::given) {
    problem.x.scale = args.is_grouped() ? expert_scale_grid(args.x, args.x_scale, std::nullopt)
                                        : scale_grid(call, args.x, args.x_scale, std::nullopt);
  }
}

Fp8Output allocate_quantized_x(Call& call, const Problem& problem, int64_t value_rows) {
  // One allocation holds the values and then the scales.
  const auto& [values, scale, batch_stride] = problem.x;
  const int64_t value_bytes = value_rows * values.row_stride;
  const int64_t groups = ceil_div(values.cols, scale.block_cols);
  const int64_t scales = std::max(values.rows * scale.row_stride, groups * scale.col_stride);
  const int64_t scale_bytes = std::max<int64_t>(scales, 1) * bytes_of(DType::f32);
  auto* q = static_cast<uint8_t*>(call.scratch(value_bytes + scale_bytes));
  return {.q = q,
          .block_cols = scale.block_cols,
          .rule = problem.x_source.rule,
          .given = {},
          .scales = {.data = reinterpret_cast<float*>(q + value_bytes),
                     .row_stride = scale.row_stride}};
}

Operand quantize_x(Call& call, const Problem& problem) {
  Operand x = problem.x;
  const Fp8Output out = allocate_quantized_x(call, problem, x.values.rows);
  const bool is_given = problem.x_source.mode == ActQuant::given;
  call.run(QuantizeProblem{
      .x = problem.x_source.values,
      .groups = groups_of(x),
      .rule = out.rule,
      .given = is_given ? x.scale : ScaleGrid{},
      .computed = {.data = is_given ? nullptr : out.scales.data, .row_stride = x.scale.row_stride},
      .q = out.q,
      .q_row_stride = x.values.row_stride,
      .routing = problem.routing,
      .computed_col_stride = x.scale.col_stride});

  x.values.data = out.q;
  if (!is_given) x.scale.data = out.scales.data;
  return x;
}

}  // namespace mirgemm::ops
