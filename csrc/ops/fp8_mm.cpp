#include "ops/fp8_mm.h"

#include "ops/act_quant.h"
#include "ops/scales.h"

namespace mirgemm::ops {
namespace {

// Copying x costs little beside the product, and spares every kernel a second way to load it.
// It also keeps x's layout from choosing the kernel, as accum="invariant" demands.
Matrix with_aligned_rows(Call& call, const Tensor& x) {
  const std::optional<Matrix> view = view_as_matrix(x);
  if (view && view->has_aligned_rows()) return *view;
  return call.matrix(call.dense_copy(x, kVectorBytes));
}

}  // namespace

Problem prepare_product(Call& call, const Fp8MmArguments& args) {
  Problem problem;
  problem.w.values = call.matrix(args.w);
  problem.y.dtype = args.output_dtype();
  problem.accum = args.accum;
  if (args.bias) {
    problem.bias = {.data = address_of(*args.bias),
                    .dtype = dtype_of(*args.bias),
                    .stride = args.bias->stride(0)};
  }
  if (problem.k() == 0) {
    problem.x.values = {.rows = row_count(shape_of(args.x)), .col_stride = 1};
    return problem;
  }
  if (args.act_quant == ActQuant::none) {
    problem.x = {.values = with_aligned_rows(call, args.x),
                 .scale = scale_grid(call, args.x, args.x_scale, args.x_block)};
  } else {
    describe_quantized_x(call, args, problem);
  }
  problem.w.scale = scale_grid(call, args.w, args.w_scale, args.w_block);
  problem.w.scale.divides = args.w_scale_divides;
  return problem;
}

void fp8_mm_op(Stack stack) {
  Fp8MmArguments args(stack);
  args.check();

  Call call(args.x);
  const ShapeView x_shape = shape_of(args.x);
  Shape y_shape(x_shape.begin(), x_shape.end());
  y_shape.back() = args.w.size(0);
  const Tensor y = allocate(args.x, y_shape, args.output_dtype());
  if (y.numel() > 0) {
    Problem problem = prepare_product(call, args);
    problem.y.data = y.mutable_data_ptr();
    const Plan plan = call.plan(problem);
    if (plan::quantizes_first(problem, plan)) quantize_x(call, problem);
    call.run(problem, plan);
  }
  stack.push(y);
}

}  // namespace mirgemm::ops
