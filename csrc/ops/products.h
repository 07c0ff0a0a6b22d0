// Runs prepared products that share their x.
#pragma once

#include <optional>
#include <span>

#include "core/activation.h"
#include "core/problem.h"
#include "ops/call.h"
#include "ops/fp8_result.h"

namespace mirgemm::ops {

// Each problem has its output's address. Whatever has to be made from x is made once.
void run_products(Call& call, std::span<const Problem> problems);

// activation(gate) * up + residual. The problems have the type of their outputs, but no address.
struct FusedProduct {
  Problem gate;
  std::optional<Problem> up;
  bool merged = false;  // the second half of gate's columns takes the place of `up`
  Activation activation = Activation::none;
  Matrix residual;

  [[nodiscard]] int64_t n() const { return merged ? gate.n() / 2 : gate.n(); }
};

struct FusedLaunch {
  Problem problem;  // its y has no address yet
  Plan plan;
};

// A kernel whose epilogue does it all, if the planner finds that faster than a second pass.
std::optional<FusedLaunch> plan_epilogue(const Call& call, const FusedProduct& product,
                                         DType y_type);

// `y` has the type of the problems' outputs.
void run_fused(Call& call, const FusedProduct& product, const Output& y);
void run_fused(Call& call, const FusedProduct& product, const Fp8Result& result);

}  // namespace mirgemm::ops
