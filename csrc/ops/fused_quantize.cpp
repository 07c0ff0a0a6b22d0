#include "ops/fused_quantize.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "ops/error.h"
#include "ops/fp8_result.h"

namespace mirgemm::ops {
namespace {

// In schema order.
struct NormArguments {
  Tensor x;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<Tensor> residual;
  std::optional<Tensor> scale;
  std::string norm_name;
  double eps;
  double weight_offset;
};

void check_input(std::string_view name, const Tensor& x) {
  check_given(name, x);
  check_dtype(name, x.scalar_type(), kFloatTypes);
  check_rows_and_columns(name, x);
}

// The norm's weight or bias.
void check_affine(std::string_view name, const std::optional<Tensor>& tensor, const Tensor& x) {
  if (!tensor) return;
  check_same_device(name, tensor, "x", x);
  check_dtype(name, tensor->scalar_type(), kFloatTypes);
  const ShapeView shape = shape_of(*tensor);
  const std::array shared{shape_of(x).back()};
  const std::array<int64_t, 3> batched{shape_of(x).front(), 1, shared[0]};
  const bool has_batches = x.dim() == 3;
  if (std::ranges::equal(shape, shared) || (has_batches && std::ranges::equal(shape, batched))) {
    return;
  }
  fail(name, " must have shape ", to_text(shared), has_batches ? " or " + to_text(batched) : "",
       " for x of shape ", to_text(shape_of(x)), ", got ", to_text(shape));
}

void check_norm(const NormArguments& args) {
  check_input("x", args.x);
  check_affine("weight", args.weight, args.x);
  check_affine("bias", args.bias, args.x);
  check_elementwise("residual", args.residual, shape_of(args.x), "x", args.x);
  if (!(args.eps >= 0)) fail("eps must be at least 0, got ", args.eps);
  if (args.weight_offset != 0 && !args.weight) {
    fail("weight_offset must be 0 without weight, got ", args.weight_offset);
  }
}

Norm parse_norm(std::string_view name) {
  if (name == "rms") return Norm::rms;
  if (name == "layer") return Norm::layer;
  fail(R"(norm must be "rms" or "layer", got ")", name, '"');
}

// A row for each batch, even if all are the same one.
Matrix affine_rows(Call& call, const std::optional<Tensor>& tensor) {
  Matrix rows = call.matrix_if_given(tensor);
  if (rows.rows == 1) rows.row_stride = 0;
  return rows;
}

Normalization describe(Call& call, const NormArguments& args, Norm norm, const Tensor& sum) {
  return {.x = call.matrix(args.x),
          .residual = call.matrix_if_given(args.residual),
          .sum = {.data = sum.mutable_data_ptr(), .dtype = dtype_of(sum)},
          .weight = affine_rows(call, args.weight),
          .bias = affine_rows(call, args.bias),
          .batch_rows = args.x.dim() == 3 ? static_cast<int32_t>(args.x.size(1)) : kWhole,
          .norm = norm,
          .eps = static_cast<float>(args.eps),
          .weight_offset = static_cast<float>(args.weight_offset)};
}

}  // namespace

void norm_quantize_op(Stack stack) {
  const NormArguments args{.x = stack.pop<Tensor>(),
                           .weight = stack.pop<std::optional<Tensor>>(),
                           .bias = stack.pop<std::optional<Tensor>>(),
                           .residual = stack.pop<std::optional<Tensor>>(),
                           .scale = stack.pop<std::optional<Tensor>>(),
                           .norm_name = stack.pop<std::string>(),
                           .eps = stack.pop<double>(),
                           .weight_offset = stack.pop<double>()};
  const QuantizeOptions options = pop_result_options(stack, args.scale);
  check_norm(args);
  const Norm norm = parse_norm(args.norm_name);
  check_result_options(options, {}, "x", args.x);

  Call call(args.x);
  const ShapeView shape = shape_of(args.x);
  constexpr std::array<int64_t, 1> kNoSum{0};
  const Fp8Result result(args.x, shape, options);
  const Tensor sum = allocate(args.x, args.residual ? shape : kNoSum, dtype_of(args.x));
  if (!result.is_empty()) result.compute(call, describe(call, args, norm, sum));
  result.push_to(stack);
  stack.push(sum);
}

void gated_quantize_op(Stack stack) {
  const auto gate = stack.pop<Tensor>();
  const auto up = stack.pop<std::optional<Tensor>>();
  auto scale = stack.pop<std::optional<Tensor>>();
  const auto activation_name = stack.pop<std::string>();
  const QuantizeOptions options = pop_result_options(stack, std::move(scale));
  check_input("gate", gate);
  check_elementwise("up", up, shape_of(gate), "gate", gate);
  const Activation activation = parse_activation(activation_name);
  check_result_options(options, {}, "gate", gate);

  Call call(gate);
  const Fp8Result result(gate, shape_of(gate), options);
  if (!result.is_empty()) {
    result.compute(
        call,
        Gating{.x = call.matrix(gate), .up = call.matrix_if_given(up), .activation = activation});
  }
  result.push_to(stack);
}

}  // namespace mirgemm::ops
