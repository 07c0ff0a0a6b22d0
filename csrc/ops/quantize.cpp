#include "ops/quantize.h"

#include <algorithm>
#include <array>

#include "ops/error.h"
#include "ops/scales.h"

namespace mirgemm::ops {
namespace {

void check_quantize(const Tensor& x, const QuantizeOptions& options) {
  check_given("x", x);
  check_same_device("scale", options.scale, "x", x);
  check_dtype("x", x.scalar_type(), kFloatTypes);
  check_rows_and_columns("x", x);
  if (options.dtype) check_dtype("dtype", *options.dtype, kFp8Types);
  check_amax_limit("amax_limit", options.amax_limit);
  if (options.per_tensor && options.block) {
    fail("block must be None with per_tensor=True, got ", to_text(*options.block));
  }
  if (!options.scale) {
    check_block("block", options.block, "x", x);
    return;
  }
  if (options.per_tensor) fail("per_tensor must be False with a given scale, got True");
  if (options.pow2) fail("pow2 must be False with a given scale, got True");
  if (options.amax_limit) {
    fail("amax_limit must be None with a given scale, got ", *options.amax_limit);
  }
  check_scale({.values = "x", .scale = "scale", .block = "block"}, x, options.scale, options.block);
}

Groups computed_groups(const Tensor& x, const QuantizeOptions& options) {
  if (!options.block) return groups_of(x, options.per_tensor ? kTensorBlock : kRowBlock, true);
  return groups_of(x, block_size(*options.block, shape_of(x).back()), false);
}

Quantized quantize(const Tensor& x, const QuantizeOptions& options) {
  Call call(x);
  const ShapeView shape = shape_of(x);
  Quantized result{.q = allocate(x, shape, options.rule().dtype),
                   .scale = options.scale ? *options.scale
                                          : allocate(x, options.scale_shape(shape), DType::f32)};
  if (x.numel() == 0) {
    if (!options.scale) fill(result.scale, options.rule().scale(0));
    return result;
  }
  call.run(describe_quantize(call, x, options, result));
  return result;
}

}  // namespace

ScaleRule scale_rule(DType dtype, bool pow2, std::optional<double> amax_limit) {
  return {.dtype = dtype,
          .pow2 = pow2,
          .amax_limit = static_cast<float>(amax_limit.value_or(INFINITY))};
}

ScaleRule QuantizeOptions::rule() const {
  return scale_rule(dtype ? dtype_of(*dtype) : DType::e4m3, pow2, amax_limit);
}

Shape QuantizeOptions::scale_shape(ShapeView shape) const {
  if (scale) return {shape_of(*scale).begin(), shape_of(*scale).end()};
  if (block) return grid_shape(shape, *block);
  if (per_tensor) return {};
  Shape rows(shape.begin(), shape.end());
  rows.back() = 1;
  return rows;
}

QuantizeProblem describe_quantize(Call& call, const Tensor& x, const QuantizeOptions& options,
                                  const Quantized& result) {
  QuantizeProblem problem;
  problem.x = call.matrix(x);
  problem.rule = options.rule();
  problem.q = static_cast<uint8_t*>(result.q.mutable_data_ptr());
  problem.q_row_stride = problem.x.cols;
  if (options.scale) {
    problem.given = scale_grid(call, x, options.scale, options.block);
    problem.groups = groups_of(x, problem.given, options.block);
  } else {
    problem.groups = computed_groups(x, options);
    problem.computed = {.data = static_cast<float*>(result.scale.mutable_data_ptr()),
                        .row_stride = problem.groups.grid_cols()};
  }
  return problem;
}

void quantize_op(Stack stack) {
  const auto x = stack.pop<Tensor>();
  const QuantizeOptions options{.block = stack.pop<Block>(),
                                .scale = stack.pop<std::optional<Tensor>>(),
                                .per_tensor = stack.pop<bool>(),
                                .dtype = stack.pop<std::optional<ScalarType>>(),
                                .pow2 = stack.pop<bool>(),
                                .amax_limit = stack.pop<std::optional<double>>()};
  check_quantize(x, options);

  const Quantized result = quantize(x, options);
  stack.push(result.q);
  stack.push(options.scale ? copy_of(result.scale, DType::f32) : result.scale);
}

void dequantize_op(Stack stack) {
  const auto q = stack.pop<Tensor>();
  const auto scale = stack.pop<std::optional<Tensor>>();
  const auto block = stack.pop<Block>();
  const ScalarType type = stack.pop<std::optional<ScalarType>>().value_or(ScalarType::BFloat16);
  check_given("q", q);
  check_same_device("scale", scale, "q", q);
  check_dtype("q", q.scalar_type(), kFp8Types);
  check_rows_and_columns("q", q);
  check_dtype("dtype", type, kFloatTypes);
  check_scale({.values = "q", .scale = "scale", .block = "block"}, q, scale, block);

  Call call(q);
  const Tensor y = allocate(q, shape_of(q), dtype_of(type));
  if (y.numel() > 0) {
    const ScaleGrid grid = scale_grid(call, q, scale, block);
    call.run(std::array{
        DequantizeProblem{.q = call.matrix(q),
                          .groups = groups_of(q, grid, block),
                          .scale = grid,
                          .y = {.data = y.mutable_data_ptr(), .dtype = dtype_of(type)}}});
  }
  stack.push(y);
}

}  // namespace mirgemm::ops
