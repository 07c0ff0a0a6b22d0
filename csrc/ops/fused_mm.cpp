#include "ops/fused_mm.h"

#include "ops/fp8_mm.h"
#include "ops/fused_mm_arguments.h"
#include "ops/products.h"

namespace mirgemm::ops {
namespace {

constexpr Fp8ResultNames kResultNames{
    .scale = "out_scale", .block = "out_block", .pow2 = "out_pow2", .amax_limit = "out_amax_limit"};

// For checked arguments whose result is not empty.
FusedProduct prepare_fused(Call& call, const FusedMmArguments& args) {
  FusedProduct product{.gate = prepare_product(call, args.gate),
                       .up = std::nullopt,
                       .merged = args.merged,
                       .activation = args.activation,
                       .residual = call.matrix_if_given(args.residual)};
  if (args.up) product.up = with_weight_of(call, *args.up, product.gate);
  return product;
}

}  // namespace

void fp8_fused_mm_op(Stack stack) {
  auto args = FusedMmArguments::pop(stack, /*has_out_scale=*/false);
  args.check();

  Call call(args.gate.x);
  const DType dtype = args.gate.output_dtype();
  const Tensor y = allocate(args.gate.x, args.output_shape(), dtype);
  if (y.numel() > 0) {
    run_fused(call, prepare_fused(call, args), {.data = y.mutable_data_ptr(), .dtype = dtype});
  }
  stack.push(y);
}

void fp8_fused_mm_quantize_op(Stack stack) {
  auto args = FusedMmArguments::pop(stack, /*has_out_scale=*/true);
  const QuantizeOptions options = pop_result_options(stack, args.out_scale);
  args.check();
  check_result_options(options, kResultNames, "x", args.gate.x);

  Call call(args.gate.x);
  const Fp8Result result(args.gate.x, args.output_shape(), options);
  if (!result.is_empty()) run_fused(call, prepare_fused(call, args), result);
  result.push_to(stack);
}

}  // namespace mirgemm::ops
