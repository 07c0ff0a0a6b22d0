#include "ops/dual_quantize.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "cpu/dual_quantize.h"
#include "ops/dual_result.h"
#include "ops/error.h"
#include "ops/fp8_mm.h"
#include "ops/offsets.h"
#include "quantize/dual.h"

namespace mirgemm::ops {
namespace {

using ShapeRef = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr DTypeSet kHalfTypes{[](DType dtype) { return is_float(dtype) && dtype != DType::f32; },
                              "bfloat16 or float16"};

void check_scale_options(const DualArguments& args) {
  const Block& block = args.block;
  if (block && *block != Shape{1, kStepRows} && *block != Shape{kStepRows, kStepRows}) {
    fail("block must be [1, 128] or [128, 128], got ", to_text(*block));
  }
  if (block && (args.per_tensor || args.scale)) {
    fail("block must be None with per_tensor=True or a given scale, got ", to_text(*block));
  }
  if (!args.scale) return;
  if (args.per_tensor) fail("per_tensor must be False with a given scale, got True");
  if (args.scale->scalar_type() != ScalarType::Float || args.scale->dim() != 0) {
    fail("scale must be 0-D and float32, got ", to_text(args.scale->scalar_type()), " of shape ",
         to_text(shape_of(*args.scale)));
  }
}

void check_rows(const DualArguments& args) {
  if (args.x.dim() == 3 && (args.offsets || args.index)) {
    fail("x must be 2-D with offsets or index, got shape ", to_text(shape_of(args.x)));
  }
  if (args.offsets) {
    check_offsets(*args.offsets);
    if (args.granularity() == Granularity::block) {
      fail("block must be None or [1, 128] with offsets, got [128, 128]");
    }
  }
  if (!args.index) return;
  if (args.index->scalar_type() != ScalarType::Long || args.index->dim() != 1) {
    fail("index must be 1-D and int64, got ", to_text(args.index->scalar_type()), " of shape ",
         to_text(shape_of(*args.index)));
  }
  check_rows_and_columns("index", *args.index);
}

void check_host_routing(const DualArguments& args, std::string_view reason) {
  if (args.offsets && args.x.is_cpu())
    check_routing(routing_of(*args.offsets), args.rows(), reason);
}

void check(const DualArguments& args) {
  const Tensor& x = args.x;
  check_given("x", x);
  check_same_device("scale", args.scale, "x", x);
  check_same_device("offsets", args.offsets, "x", x);
  check_same_device("index", args.index, "x", x);
  check_dtype("x", x.scalar_type(), kFloatTypes);
  if (x.dim() != 2 && x.dim() != 3) fail("x must be 2-D or 3-D, got shape ", to_text(shape_of(x)));
  check_rows_and_columns("x", x);
  check_scale_options(args);
  check_rows(args);
  if (!args.as_is && !args.transposed) fail("as_is or transposed must be True, got neither");
  check_host_routing(args, args.index ? "index has that many rows" : "x has that many rows");
}

void check_like_gate(std::string_view name, const Tensor& tensor, const Tensor& gate) {
  check_given(name, tensor);
  check_elementwise(name, tensor, shape_of(gate), "gate", gate);
  if (tensor.scalar_type() != gate.scalar_type()) {
    fail(name, " must have the dtype of gate, ", to_text(gate.scalar_type()), ", got ",
         to_text(tensor.scalar_type()));
  }
}

struct SwigluArguments {
  DualArguments dual;  // whose x is the gate
  Tensor up;
  std::optional<Tensor> grad;
  std::optional<Tensor> row_weights;
  bool recomputes = false;
};

// Takes them from the gate on.
SwigluArguments pop_swiglu(Stack& stack, const std::optional<Tensor>& grad, bool is_routed) {
  SwigluArguments args{.dual = {.x = stack.pop<Tensor>(), .block = std::nullopt},
                       .up = stack.pop<Tensor>(),
                       .grad = grad,
                       .row_weights = std::nullopt};
  args.dual.block = stack.pop<Block>();
  if (is_routed) {
    args.dual.offsets = stack.pop<std::optional<Tensor>>();
    args.row_weights = stack.pop<std::optional<Tensor>>();
  }
  args.dual.per_tensor = stack.pop<bool>();
  args.dual.transposed = stack.pop<bool>();
  args.dual.is_merged = is_routed && grad;
  if (args.dual.is_merged) args.recomputes = stack.pop<bool>();
  return args;
}

void check(const SwigluArguments& args) {
  const Tensor& gate = args.dual.x;
  check_given("gate", gate);
  check_dtype("gate", gate.scalar_type(), kHalfTypes);
  if (gate.dim() != 2) fail("gate must be 2-D, got shape ", to_text(shape_of(gate)));
  check_rows_and_columns("gate", gate);
  if (args.dual.cols() > INT32_MAX) {
    fail("gate must have at most 2^30 - 128 columns, got shape ", to_text(shape_of(gate)));
  }
  check_like_gate("up", args.up, gate);
  if (args.grad) check_like_gate("grad", *args.grad, gate);
  check_elementwise("row_weights", args.row_weights, shape_of(gate).first(1), "gate", gate);
  check_same_device("offsets", args.dual.offsets, "gate", gate);
  check_scale_options(args.dual);
  check_rows(args.dual);
  check_host_routing(args.dual, "gate has that many rows");
}

// A GPU reads along rows, so any other layout is better turned by the kernel that is made for that.
Operand matrices_of(Call& call, const Tensor& x) {
  const Operand view = view_as_matrices(x).value_or(Operand{});
  if (!call.device().is_cuda || view.values.col_stride == 1 || x.numel() == 0) return view;
  return view_as_matrices(call.dense_copy(x, kVectorBytes)).value_or(Operand{});
}

template <typename AnyProblem>
void run(Call& call, const AnyProblem& problem) {
  if (!call.device().is_cuda) {
    cpu::quantize_dual(problem, plan::choose_isa(call.device(), forced_kernels()), call);
  } else if constexpr (MIRGEMM_WITH_CUDA != 0) {
    gpu::quantize_dual(problem, call.device(), call);
  }
}

void quantize_swiglu(const SwigluArguments& args, Stack& stack) {
  check(args);
  const Tensor& gate = args.dual.x;
  Call call(gate);
  std::vector results{DualResult(args.dual)};
  std::optional<Tensor> terms;
  if (args.dual.is_merged) {
    terms = allocate(gate, Shape{ceil_div(gate.size(1), kStepRows), gate.size(0)}, DType::f32);
    DualArguments value = args.dual;
    value.is_merged = value.as_is = false;
    value.transposed = args.recomputes;
    results.emplace_back(value);
  } else if (args.grad) {
    results.emplace_back(args.dual);
  }
  if (!results.front().is_empty()) {
    const Operand x{.values = with_aligned_rows(call, gate)};
    run(call,
        SwigluProblem{
            .gate = x.values,
            .up = with_aligned_rows(call, args.up),
            .grad = args.grad ? with_aligned_rows(call, *args.grad) : Matrix{},
            .row_weights =
                args.row_weights ? view_as_matrix(*args.row_weights).value_or(Matrix{}) : Matrix{},
            .results = {results.front().describe(x), results.back().describe(x)},
            .weight_terms = terms ? static_cast<float*>(terms->mutable_data_ptr()) : nullptr});
  }
  results.front().push_to(stack);
  if (terms) {
    stack.push(torch::stable::sum(*terms, ShapeRef(Shape{0})));
    results.back().push_transposed_to(stack);
  } else if (args.grad) {
    results.back().push_to(stack);
  }
}

}  // namespace

void quantize_dual_op(Stack stack) {
  const DualArguments args{.x = stack.pop<Tensor>(),
                           .block = stack.pop<Block>(),
                           .scale = stack.pop<std::optional<Tensor>>(),
                           .offsets = stack.pop<std::optional<Tensor>>(),
                           .index = stack.pop<std::optional<Tensor>>(),
                           .per_tensor = stack.pop<bool>(),
                           .as_is = stack.pop<bool>(),
                           .transposed = stack.pop<bool>()};
  check(args);

  Call call(args.x);
  const DualResult result(args);
  if (!result.is_empty()) run(call, result.describe(matrices_of(call, args.x)));
  result.push_to(stack);
}

void swiglu_quantize_dual_op(Stack stack) {
  quantize_swiglu(pop_swiglu(stack, std::nullopt, /*is_routed=*/true), stack);
}

void swiglu_grad_quantize_dual_op(Stack stack) {
  const auto grad = stack.pop<Tensor>();
  quantize_swiglu(pop_swiglu(stack, grad, /*is_routed=*/false), stack);
}

void merged_swiglu_grad_quantize_dual_op(Stack stack) {
  const auto grad = stack.pop<Tensor>();
  quantize_swiglu(pop_swiglu(stack, grad, /*is_routed=*/true), stack);
}

}  // namespace mirgemm::ops
