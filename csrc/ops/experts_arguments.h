// The arguments of fp8_experts, and their checks.
#pragma once

#include <optional>
#include <string>

#include "core/experts.h"
#include "ops/fp8_mm_arguments.h"

namespace mirgemm::ops {

struct ExpertsArguments {
  static ExpertsArguments pop(Stack& stack);

  // Throws unless the call is legal. Sets the last three members, and what each product's check
  // sets.
  void check();

  [[nodiscard]] const Tensor& x() const { return gate_up.x; }

  // Both have the tokens as their x, and no offsets.
  Fp8MmArguments gate_up;
  Fp8MmArguments down;
  Tensor top_k_ids;
  Tensor top_k_weights;
  std::optional<Tensor> expert_map = std::nullopt;
  std::string activation_name{};
  std::string gate_name{};
  std::optional<double> limit = std::nullopt;
  double alpha = 1;
  double up_offset = 0;
  bool weights_on_input = false;

  Activation activation = Activation::none;
  GateLayout gate = GateLayout::halves;
  Clamp clamp{};
};

}  // namespace mirgemm::ops
