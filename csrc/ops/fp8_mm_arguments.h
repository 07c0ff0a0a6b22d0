// The arguments of fp8_mm and fp8_grouped_mm, and their checks.
#pragma once

#include <optional>
#include <string>

#include "core/problem.h"
#include "ops/checks.h"
#include "ops/stack.h"

namespace mirgemm::ops {

struct Fp8MmArguments {
  explicit Fp8MmArguments(Stack& stack, bool has_offsets = false);

  // Throws unless the call is legal. Sets `act_quant` and `accum`.
  void check();

  [[nodiscard]] DType output_dtype() const;

  // In schema order, which is the order in which they leave the stack.
  Tensor x;
  Tensor w;
  std::optional<Tensor> offsets;  // in fp8_grouped_mm, and only there
  std::optional<Tensor> x_scale;
  std::optional<Tensor> w_scale;
  std::optional<Tensor> bias;
  Block x_block;
  Block w_block;
  bool w_scale_divides;
  std::string act_quant_name;
  bool act_pow2;
  std::optional<double> act_amax_limit;
  std::optional<ScalarType> out_dtype;
  std::string accum_name;

  ActQuant act_quant = ActQuant::none;
  Accum accum = Accum::precise;
};

struct Fp8GroupedMmArguments : Fp8MmArguments {
  explicit Fp8GroupedMmArguments(Stack& stack) : Fp8MmArguments(stack, /*has_offsets=*/true) {}
};

}  // namespace mirgemm::ops
