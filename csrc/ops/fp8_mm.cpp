#include "ops/fp8_mm.h"

#include "ops/act_quant.h"
#include "ops/offsets.h"
#include "ops/products.h"
#include "ops/scales.h"

namespace mirgemm::ops {
namespace {

Bias bias_of(const Fp8MmArguments& args) {
  if (!args.bias) return {};
  return {.data = address_of(*args.bias),
          .dtype = dtype_of(*args.bias),
          .stride = strides_of(*args.bias).back(),
          .expert_stride = args.is_grouped() ? expert_stride_of(*args.bias) : 0};
}

Tensor multiply(const Fp8MmArguments& args) {
  Call call(args.x);
  Tensor y = allocate(args.x, args.output_shape(), args.output_dtype());
  if (y.numel() == 0) return y;
  if (args.offsets && args.offsets->numel() == 0) {
    fill(y, 0);  // without experts, every row is past the last
    return y;
  }
  Problem problem = prepare_product(call, args);
  problem.y.data = y.mutable_data_ptr();
  run_products(call, {&problem, 1});
  return y;
}

}  // namespace

Matrix with_aligned_rows(Call& call, const Tensor& x) {
  const std::optional<Matrix> view = view_as_matrix(x);
  if (view && view->has_aligned_rows()) return *view;
  return call.matrix(call.dense_copy(x, kVectorBytes));
}

Problem prepare_product(Call& call, const Fp8MmArguments& args) {
  Problem problem;
  problem.y.dtype = args.output_dtype();
  problem.accum = args.accum;
  if (args.offsets) problem.routing = routing_of(*args.offsets);
  if (shape_of(args.x).back() == 0) {
    problem.x.values = {.rows = row_count(shape_of(args.x)), .col_stride = 1};
  } else if (args.act_quant == ActQuant::none) {
    problem.x = {.values = with_aligned_rows(call, args.x),
                 .scale = scale_grid(call, args.x, args.x_scale, args.x_block)};
  } else {
    describe_quantized_x(call, args, call.matrix(args.x), problem);
  }
  return with_weight_of(call, args, problem);
}

Problem with_weight_of(Call& call, const Fp8MmArguments& args, Problem problem) {
  problem.w = view_as_matrices(args.w).value_or(Operand{});
  problem.bias = bias_of(args);
  if (problem.k() == 0) return problem;
  problem.w.scale = args.is_grouped() ? expert_scale_grid(args.w, args.w_scale, args.w_block)
                                      : scale_grid(call, args.w, args.w_scale, args.w_block);
  problem.w.scale.divides = args.w_scale_divides;
  return problem;
}

void fp8_mm_op(Stack stack) {
  Fp8MmArguments args(stack);
  args.check();
  stack.push(multiply(args));
}

void fp8_grouped_mm_op(Stack stack) {
  Fp8GroupedMmArguments args(stack);
  args.check();
  // Reading a GPU's offsets would make the host wait, so its kernels mend them instead.
  if (args.offsets && args.x.is_cpu()) check_routing(routing_of(*args.offsets), args.x.size(0));
  stack.push(multiply(args));
}

}  // namespace mirgemm::ops
