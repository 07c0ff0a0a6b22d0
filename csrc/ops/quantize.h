// The quantize and dequantize operators.
#pragma once

#include <optional>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/stack.h"

namespace mirgemm::ops {

// quantize's arguments after x.
struct QuantizeOptions {
  Block block = std::nullopt;
  std::optional<Tensor> scale = std::nullopt;
  bool per_tensor = false;
  std::optional<ScalarType> dtype = std::nullopt;
  bool pow2 = false;
  std::optional<double> amax_limit = std::nullopt;
};

struct Quantized {
  Tensor q;
  Tensor scale;  // computed, or the given one itself
};

// For checked arguments. The rows of q, and of a computed grid of scales, are padded to a multiple
// of `row_bytes`.
Quantized quantize(Call& call, const Tensor& x, const QuantizeOptions& options, int row_bytes);

void quantize_op(Stack stack);
void dequantize_op(Stack stack);

}  // namespace mirgemm::ops
