// The quantize and dequantize operators.
#pragma once

#include <optional>

#include "core/quantization.h"
#include "ops/call.h"
#include "ops/checks.h"
#include "ops/stack.h"

namespace mirgemm::ops {

// quantize's arguments after x.
struct QuantizeOptions {
  Block block;
  std::optional<Tensor> scale = std::nullopt;
  bool per_tensor = false;
  std::optional<ScalarType> dtype = std::nullopt;
  bool pow2;
  std::optional<double> amax_limit;

  [[nodiscard]] ScaleRule rule() const;
  // Of the scale that comes back with values of that shape.
  [[nodiscard]] Shape scale_shape(ShapeView shape) const;
};

struct Quantized {
  Tensor q;
  Tensor scale;  // written only if the options give none
};

// For an x that is not empty, and checked options.
QuantizeProblem describe_quantize(Call& call, const Tensor& x, const QuantizeOptions& options,
                                  const Quantized& result);

// From checked arguments.
ScaleRule scale_rule(DType dtype, bool pow2, std::optional<double> amax_limit);

void quantize_op(Stack stack);
void dequantize_op(Stack stack);

}  // namespace mirgemm::ops
