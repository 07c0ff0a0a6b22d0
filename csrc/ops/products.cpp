#include "ops/products.h"

#include <array>

#include "ops/act_quant.h"

namespace mirgemm::ops {
namespace {

Matrix dense_matrix(const void* data, DType dtype, int64_t rows, int64_t cols) {
  return {.data = data,
          .dtype = dtype,
          .rows = rows,
          .cols = cols,
          .row_stride = cols,
          .col_stride = 1};
}

Operand widened(Call& call, const Operand& x) {
  const int64_t bytes = x.values.rows * x.values.cols * bytes_of(DType::bf16);
  const Output wide{.data = call.scratch(bytes), .dtype = DType::bf16};
  call.run(DequantizeProblem{.q = x.values, .groups = groups_of(x), .scale = x.scale, .y = wide});
  return {.values = dense_matrix(wide.data, wide.dtype, x.values.rows, x.values.cols)};
}

// Gives a problem temporary memory for its output, unless it has some, and returns that output.
Matrix place_output(Call& call, Problem& problem) {
  Output& y = problem.y;
  if (y.data == nullptr) y.data = call.scratch(problem.m() * problem.n() * bytes_of(y.dtype));
  return dense_matrix(y.data, y.dtype, problem.m(), problem.n());
}

// Runs the products, the first into `gate_data` if that is not null. Returns what is left to do.
Gating run_unfinished(Call& call, const FusedProduct& product, void* gate_data) {
  std::array problems{product.gate, product.up.value_or(Problem{})};
  problems[0].y.data = gate_data;
  Gating gating{.x = place_output(call, problems[0]),
                .up = product.up ? place_output(call, problems[1]) : Matrix{},
                .residual = product.residual,
                .activation = product.activation};
  if (product.merged) {
    gating.x.cols = product.n();
    gating.up = gating.x;
    gating.up.data = gating.x.row_data(0) + (product.n() * bytes_of(gating.x.dtype));
  }
  run_products(call, std::span(problems).first(product.up ? 2 : 1));
  return gating;
}

}  // namespace

void run_products(Call& call, std::span<const Problem> problems) {
  std::optional<Operand> quantized;
  std::optional<Operand> wide;
  for (Problem problem : problems) {
    const Plan plan = call.plan(problem);
    if (plan::quantizes_first(problem, plan)) {
      if (!quantized) quantized = quantize_x(call, problem);
      problem.x = *quantized;
      problem.x_source = {};
    }
    if (plan::widens_first(problem, plan)) {
      if (!wide) wide = widened(call, problem.x);
      problem.x = *wide;
    }
    call.run(problem, plan);
  }
}

void run_fused(Call& call, const FusedProduct& product, const Output& y) {
  // Unless it is twice as wide, the first product goes to y, and is finished in place.
  const Gating gating = run_unfinished(call, product, product.merged ? nullptr : y.data);
  const bool is_finished = gating.activation == Activation::none && gating.up.data == nullptr &&
                           gating.residual.data == nullptr;
  if (!is_finished) call.run(gating, y);
}

void run_fused(Call& call, const FusedProduct& product, const Fp8Result& result) {
  result.compute(call, run_unfinished(call, product, nullptr));
}

}  // namespace mirgemm::ops
