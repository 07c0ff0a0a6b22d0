// Each expert's gradient is an ordinary product of some columns of both operands. A GPU has kernels
// of its own for those, as the host may not read the offsets. Hopper's also takes a large dense
// product with block scales.
#include "ops/wgrad.h"

#include <algorithm>
#include <array>

#include "ops/error.h"
#include "ops/fp8_mm.h"
#include "ops/offsets.h"
#include "ops/products.h"
#include "portable/wgrad.h"
#include "sm90/wgrad.h"

namespace mirgemm::ops {
namespace {

// In schema order.
struct Arguments {
  Tensor grad_t;
  Tensor x_t;
  Tensor grad_scale;
  Tensor x_scale;
  std::optional<Tensor> offsets;
  Block block;
  std::optional<ScalarType> out_dtype;
};

void check_codes(std::string_view name, const Tensor& codes) {
  if (codes.scalar_type() != ScalarType::Float8_e4m3fn || codes.dim() != 2) {
    fail(name, " must be 2-D and float8_e4m3fn, got ", to_text(codes.scalar_type()), " of shape ",
         to_text(shape_of(codes)));
  }
  check_rows_and_columns(name, codes);
}

void check_scales(std::string_view name, const Tensor& scales, const Tensor& codes,
                  const Arguments& args) {
  if (scales.scalar_type() != ScalarType::Float) {
    fail(name, " must be float32, got ", to_text(scales.scalar_type()));
  }
  if (!args.block && scales.dim() == 0) return;
  Shape shape{codes.size(0), 1};
  if (args.offsets) shape.insert(shape.begin(), args.offsets->size(0));
  if (args.block) shape = grid_shape(shape_of(codes), *args.block);
  if (!std::ranges::equal(shape_of(scales), shape)) {
    fail(name, " must have shape ", args.block ? "" : "[] or ", to_text(shape), ", got ",
         to_text(shape_of(scales)));
  }
}

void check(const Arguments& args) {
  const std::array<std::pair<const char*, const Tensor*>, 4> tensors{
      {{"grad_t", &args.grad_t},
       {"x_t", &args.x_t},
       {"grad_scale", &args.grad_scale},
       {"x_scale", &args.x_scale}}};
  for (const auto& [name, tensor] : tensors) {
    check_given(name, *tensor);
    check_same_device(name, *tensor, "grad_t", args.grad_t);
  }
  check_same_device("offsets", args.offsets, "grad_t", args.grad_t);
  check_codes("grad_t", args.grad_t);
  check_codes("x_t", args.x_t);
  const int64_t columns = args.grad_t.size(1);
  if (args.x_t.size(1) != columns) {
    fail("x_t must have shape [K, ", columns, "], with the columns of grad_t, got ",
         to_text(shape_of(args.x_t)));
  }
  if (args.offsets) check_offsets(*args.offsets);
  if (args.block && *args.block != Shape{1, kStepRows}) {
    fail("block must be None or [1, 128], got ", to_text(*args.block));
  }
  check_scales("grad_scale", args.grad_scale, args.grad_t, args);
  check_scales("x_scale", args.x_scale, args.x_t, args);
  if (args.out_dtype) check_dtype("out_dtype", *args.out_dtype, kFloatTypes);
  if (args.offsets && args.grad_t.is_cpu()) {
    check_routing(routing_of(*args.offsets), columns, "grad_t has that many columns");
  }
}

WgradOperand operand_of(Call& call, const Tensor& codes, const Tensor& scales, bool has_steps) {
  const int64_t dims = scales.dim();
  return {.codes = with_aligned_rows(call, codes),
          .scales = static_cast<const float*>(address_of(scales)),
          .row_stride = dims > 0 ? scales.stride(dims - 2) : 0,
          .step_stride = has_steps ? scales.stride(1) : 0,
          .expert_stride = dims == 3 ? scales.stride(0) : 0};
}

Operand columns_of(const WgradOperand& operand, uint32_t expert, StepInterval steps) {
  const int64_t first = int64_t{steps.begin} * kStepRows;
  Matrix codes = operand.codes;
  codes.data = codes.row_data(0) + first;
  codes.cols = std::min(codes.cols - first, int64_t{steps.end - steps.begin} * kStepRows);
  if (codes.cols <= 0) return {.values = {.rows = codes.rows, .col_stride = 1}};
  const bool has_steps = operand.step_stride != 0 && codes.cols > kStepRows;
  return {.values = codes,
          .scale = {.data = operand.scale_at(expert, 0, steps.begin),
                    .block_rows = has_steps || operand.row_stride != 0 ? 1 : kWhole,
                    .block_cols = has_steps ? kStepRows : kWhole,
                    .row_stride = operand.row_stride,
                    .col_stride = operand.step_stride}};
}

Problem product_of(const WgradProblem& wgrad, uint32_t expert, ExpertSpan& span) {
  const StepInterval steps = wgrad.steps_of(expert, span);
  Problem product;
  product.x = columns_of(wgrad.grad, expert, steps);
  product.w = columns_of(wgrad.x, expert, steps);
  product.w.values.dtype = DType::e4m3;
  const int64_t matrix_bytes = wgrad.n() * wgrad.k() * bytes_of(wgrad.y.dtype);
  product.y = {.data = static_cast<uint8_t*>(wgrad.y.data) + (expert * matrix_bytes),
               .dtype = wgrad.y.dtype};
  return product;
}

bool suits_hopper_kernel(const Call& call, const WgradProblem& problem) {
  if (!sm90::can_run_wgrad(call.device())) return false;
  const plan::Shortlist& forced = forced_kernels();
  if (problem.routing.exists()) {
    return std::ranges::any_of(forced.candidates(),
                               [](const Candidate& each) { return each.kernel().is_hopper(); });
  }
  if (!problem.has_step_scales || !forced.pattern().empty()) return false;
  ExpertSpan span;
  return sm90::wgrad_cycles(problem, call.device()) <
         call.plan(product_of(problem, 0, span)).cycles;
}

void run_on_hopper(Call& call, WgradProblem problem, const Tensor& y) {
  if constexpr (MIRGEMM_WITH_SM90 != 0) {
    // TMA stores only to aligned rows.
    const bool is_aligned = problem.k() * bytes_of(problem.y.dtype) % kVectorBytes == 0;
    const Tensor target = is_aligned ? y : allocate(y, shape_of(y), problem.y.dtype, kVectorBytes);
    problem.y.data = target.mutable_data_ptr();
    problem.y_row_stride = target.stride(target.dim() - 2);
    sm90::wgrad(problem, call.device(), call);
    if (!is_aligned) copy_into(y, target);
  }
}

void run(Call& call, const Arguments& args, const Tensor& y) {
  const bool has_steps = args.block.has_value();
  const WgradProblem problem{.grad = operand_of(call, args.grad_t, args.grad_scale, has_steps),
                             .x = operand_of(call, args.x_t, args.x_scale, has_steps),
                             .has_step_scales = has_steps,
                             .routing = args.offsets ? routing_of(*args.offsets) : Routing{},
                             .y = {.data = y.mutable_data_ptr(), .dtype = dtype_of(y)},
                             .y_row_stride = args.x_t.size(0)};
  if (suits_hopper_kernel(call, problem)) return run_on_hopper(call, problem, y);
  if constexpr (MIRGEMM_WITH_CUDA != 0) {
    if (call.device().is_cuda && args.offsets) return portable::wgrad(problem, call);
  }
  ExpertSpan span;
  for (uint32_t expert = 0; expert < problem.experts(); ++expert) {
    const Problem product = product_of(problem, expert, span);
    run_products(call, {&product, 1});
  }
}

}  // namespace

void fp8_wgrad_op(Stack stack) {
  const Arguments args{.grad_t = stack.pop<Tensor>(),
                       .x_t = stack.pop<Tensor>(),
                       .grad_scale = stack.pop<Tensor>(),
                       .x_scale = stack.pop<Tensor>(),
                       .offsets = stack.pop<std::optional<Tensor>>(),
                       .block = stack.pop<Block>(),
                       .out_dtype = stack.pop<std::optional<ScalarType>>()};
  check(args);

  Call call(args.grad_t);
  Shape shape{args.grad_t.size(0), args.x_t.size(0)};
  if (args.offsets) shape.insert(shape.begin(), args.offsets->size(0));
  const Tensor y =
      allocate(args.grad_t, shape, dtype_of(args.out_dtype.value_or(ScalarType::BFloat16)));
  if (y.numel() == 0 || args.grad_t.size(1) == 0) {
    fill(y, 0);
  } else {
    run(call, args, y);
  }
  stack.push(y);
}

}  // namespace mirgemm::ops
