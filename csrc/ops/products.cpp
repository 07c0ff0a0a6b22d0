#include "ops/products.h"

#include <algorithm>
#include <array>

#include "core/widen.h"
#include "ops/act_quant.h"

namespace mirgemm::ops {
namespace {

Problem joined(std::span<const Problem> problems) {
  Problem joint = problems.front();
  for (const Problem& other : problems.subspan(1))
    joint.siblings.at(joint.weights++ - 1) = other.weight(0);
  return joint;
}

// Launches products that share their x. Whatever has to be made from it is made once.
class Launcher {
 public:
  explicit Launcher(Call& call) : call_(&call) {}

  void run(Problem problem, const Plan& plan) {
    if (plan::quantizes_first(problem, plan)) {
      if (!quantized_) quantized_ = quantize_x(*call_, problem);
      problem.x = *quantized_;
      problem.x_source = {};
    }
    if (plan::widens_first(problem, plan)) {
      if (!wide_) {
        const std::array pass{widening(problem.x, call_->scratch(wide_bytes(problem.x.values)))};
        call_->run(pass);
        wide_ = {.values = result_of(pass.front())};
      }
      problem.x = *wide_;
    }
    call_->run(problem, plan);
  }

  // In one launch, if a kernel can take them all.
  void run_together(std::span<const Problem> problems) {
    if (problems.size() > 1) {
      const Problem joint = joined(problems);
      if (const std::optional<Plan> plan = call_->find_plan(joint)) return run(joint, *plan);
    }
    for (const Problem& problem : problems) run(problem, call_->plan(problem));
  }

 private:
  Call* call_;
  std::optional<Operand> quantized_;
  std::optional<Operand> wide_;
};

// Gives a problem temporary memory for its output, unless it has some, and returns that output.
Matrix place_output(Call& call, Problem& problem) {
  Output& y = problem.y;
  if (y.data == nullptr) y.data = call.scratch(problem.m() * problem.n() * bytes_of(y.dtype));
  return problem.y_matrix();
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

std::optional<FusedLaunch> plan_epilogue(const Call& call, const FusedProduct& product,
                                         DType y_type) {
  if (!call.device().is_cuda) return std::nullopt;
  const int64_t n = product.n();
  const std::optional<Problem> gate = product.gate.with_w_rows(0, n);
  const std::optional<Problem> up = product.merged ? product.gate.with_w_rows(n, n) : product.up;
  if (!gate || (product.merged && !up)) return std::nullopt;

  Problem problem = up ? joined(std::array{*gate, *up}) : *gate;
  problem.fusion.activation = product.activation;
  problem.fusion.is_gated = up.has_value();
  problem.fusion.residual = product.residual;
  problem.y.dtype = y_type;
  const std::optional<Plan> plan = call.find_plan(problem);
  if (!plan || !plan->candidate.kernel().fuses()) return std::nullopt;
  return FusedLaunch{.problem = problem, .plan = *plan};
}

void run_products(Call& call, std::span<const Problem> problems) {
  Launcher launcher(call);
  for (size_t first = 0; first < problems.size(); first += kMostWeights) {
    launcher.run_together(
        problems.subspan(first, std::min<size_t>(kMostWeights, problems.size() - first)));
  }
}

void run_fused(Call& call, const FusedProduct& product, const Output& y) {
  if (std::optional<FusedLaunch> fused = plan_epilogue(call, product, y.dtype)) {
    fused->problem.y = y;
    return Launcher(call).run(fused->problem, fused->plan);
  }
  // Unless it is twice as wide, the first product goes to y, and is finished in place.
  const Gating gating = run_unfinished(call, product, product.merged ? nullptr : y.data);
  const bool is_finished = gating.activation == Activation::none && gating.up.data == nullptr &&
                           gating.residual.data == nullptr;
  if (!is_finished) call.run(gating, y);
}

void run_fused(Call& call, const FusedProduct& product, const Fp8Result& result) {
  const Fp8Output out = result.output();
  if (out.block_cols == kFusedGroup) {
    if (std::optional<FusedLaunch> fused = plan_epilogue(call, product, DType::e4m3)) {
      fused->problem.y.data = out.q;
      fused->problem.fusion.rule = out.rule;
      fused->problem.fusion.y_scale = out.scales;
      return Launcher(call).run(fused->problem, fused->plan);
    }
  } else if (product.up || product.merged) {
    // No tile holds a whole row, so its scale takes a second pass. A gated epilogue halves what
    // that pass reads, which pays only if that is more than a launch's worth.
    constexpr int64_t kLeastValues = 2'000'000;
    const bool is_large = product.gate.m() * product.n() >= kLeastValues;
    if (auto fused = is_large ? plan_epilogue(call, product, product.gate.y.dtype) : std::nullopt) {
      return result.quantize(call, fused->problem.y.dtype, [&](const Output& values) {
        fused->problem.y = values;
        Launcher(call).run(fused->problem, fused->plan);
      });
    }
  }
  result.compute(call, run_unfinished(call, product, nullptr));
}

}  // namespace mirgemm::ops
