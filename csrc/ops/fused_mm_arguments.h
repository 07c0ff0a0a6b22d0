// The arguments that fp8_fused_mm and fp8_fused_mm_quantize share, and their checks.
#pragma once

#include <optional>
#include <string>

#include "core/activation.h"
#include "ops/fp8_mm_arguments.h"

namespace mirgemm::ops {

struct FusedMmArguments {
  static FusedMmArguments pop(Stack& stack, bool has_out_scale);

  // Throws unless the call is legal. Sets `activation`, and what each product's check sets.
  void check();

  [[nodiscard]] Shape output_shape() const;

  Fp8MmArguments gate;  // the product with w
  std::optional<Fp8MmArguments> up;
  const char* stray_argument;  // up_scale or up_bias, if it came without up
  std::optional<Tensor> residual;
  std::optional<Tensor> out_scale;
  std::string activation_name;
  bool merged;

  Activation activation = Activation::none;
};

}  // namespace mirgemm::ops
