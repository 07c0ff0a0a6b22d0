#include "ops/fp8_mm.h"

#include "ops/quantize.h"
#include "ops/scales.h"

namespace mirgemm::ops {
namespace {

constexpr int64_t kDefaultGroupWidth = 128;

// Copying x costs little beside the product, and spares every kernel a second way to load it.
// It also keeps x's layout from choosing the kernel, as accum="invariant" demands.
Matrix with_aligned_rows(Call& call, const Tensor& x) {
  const std::optional<Matrix> view = view_as_matrix(x);
  if (view && view->has_aligned_rows()) return *view;
  return call.matrix(call.dense_copy(x, kVectorBytes));
}

Operand prepare_x(Call& call, const Fp8MmArguments& args) {
  const ActQuant mode = args.act_quant();
  if (mode == ActQuant::none) {
    return {.values = with_aligned_rows(call, args.x),
            .scale = scale_grid(call, args.x, args.x_scale, args.x_block)};
  }

  QuantizeOptions options{.block = args.x_block,
                          .scale = args.x_scale,
                          .per_tensor = mode == ActQuant::tensor,
                          .pow2 = args.act_pow2,
                          .amax_limit = args.act_amax_limit};
  if (mode == ActQuant::group && !options.block) {
    options.block = Shape{1, args.w_block ? args.w_block->back() : kDefaultGroupWidth};
  }
  const Quantized x = quantize(call, args.x, options, kVectorBytes);
  return {.values = call.matrix(call.keep(x.q)),
          .scale = scale_grid(call, x.q, call.keep(x.scale), options.block)};
}

}  // namespace

Problem prepare_product(Call& call, const Fp8MmArguments& args) {
  Problem problem;
  problem.w.values = call.matrix(args.w);
  problem.y.dtype = args.output_dtype();
  problem.accum = args.accum();
  if (args.bias) {
    problem.bias = {.data = address_of(*args.bias),
                    .dtype = dtype_of(*args.bias),
                    .stride = args.bias->stride(0)};
  }
  if (problem.k() == 0) {
    problem.x.values = {.rows = row_count(shape_of(args.x)), .col_stride = 1};
    return problem;
  }
  problem.x = prepare_x(call, args);
  problem.w.scale = scale_grid(call, args.w, args.w_scale, args.w_block);
  problem.w.scale.divides = args.w_scale_divides;
  return problem;
}

void fp8_mm_op(Stack stack) {
  const Fp8MmArguments args(stack);
  args.check();

  Call call(args.x);
  const ShapeView x_shape = shape_of(args.x);
  Shape y_shape(x_shape.begin(), x_shape.end());
  y_shape.back() = args.w.size(0);
  const Tensor y = allocate(args.x, y_shape, args.output_dtype());
  if (y.numel() > 0) {
    Problem problem = prepare_product(call, args);
    problem.y.data = y.mutable_data_ptr();
    call.run(problem);
  }
  stack.push(y);
}

}  // namespace mirgemm::ops
