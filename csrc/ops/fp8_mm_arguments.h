// The arguments of fp8_mm and fp8_grouped_mm, and their checks.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "core/problem.h"
#include "ops/checks.h"
#include "ops/stack.h"

namespace mirgemm::ops {

// What messages call a weight and its companions, as some operators take several.
struct WeightNames {
  std::string w = "w";
  std::string w_scale = "w_scale";
  std::string bias = "bias";
  std::string w_block = "w_block";
  std::string x_scale = "x_scale";
};

// This struct and the next are in schema order, which is the order in which they leave the stack.
struct Fp8Tensors {
  static Fp8Tensors pop(Stack& stack, bool has_offsets = false);

  Tensor x;
  Tensor w;
  std::optional<Tensor> offsets = std::nullopt;  // in fp8_grouped_mm, and only there
  std::optional<Tensor> x_scale;
  std::optional<Tensor> w_scale;
  std::optional<Tensor> bias;
  WeightNames names{};
};

struct Fp8Options {
  Fp8Options() = default;
  explicit Fp8Options(Stack& stack);

  Block x_block;
  Block w_block;
  bool w_scale_divides = false;
  std::string act_quant_name;
  bool act_pow2 = false;
  std::optional<double> act_amax_limit;
  std::optional<ScalarType> out_dtype;
  std::string accum_name;
};

struct Fp8MmArguments : Fp8Tensors, Fp8Options {
  explicit Fp8MmArguments(Stack& stack, bool has_offsets = false)
      : Fp8Tensors(Fp8Tensors::pop(stack, has_offsets)), Fp8Options(stack) {}
  Fp8MmArguments(Fp8Tensors tensors, Fp8Options options)
      : Fp8Tensors(std::move(tensors)), Fp8Options(std::move(options)) {}

  // Throws unless the call is legal. Sets `act_quant` and `accum`.
  void check();

  // Parts of that. The second is all that follows the types and shapes of x and w.
  void check_devices() const;
  void check_companions();

  [[nodiscard]] bool is_grouped() const { return w.dim() == 3; }

  [[nodiscard]] Shape output_shape() const;
  [[nodiscard]] DType output_dtype() const;

  ActQuant act_quant = ActQuant::none;
  Accum accum = Accum::precise;
};

struct Fp8GroupedMmArguments : Fp8MmArguments {
  explicit Fp8GroupedMmArguments(Stack& stack) : Fp8MmArguments(stack, /*has_offsets=*/true) {}
};

}  // namespace mirgemm::ops
