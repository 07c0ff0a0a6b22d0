// tiled_mm's arguments and their checks.
#pragma once

#include <optional>
#include <string>

#include "core/problem.h"
#include "ops/checks.h"
#include "ops/stack.h"

namespace mirgemm::ops {

struct TiledMmArguments {
  explicit TiledMmArguments(Stack& stack);

  // Throws unless the call is legal. Sets `precision`, which 16-bit operands leave at fp32.
  void check();

  [[nodiscard]] int64_t batches() const;
  [[nodiscard]] DType output_dtype() const;
  [[nodiscard]] Shape output_shape() const;

  // In schema order, which is the order in which they leave the stack.
  Tensor a;
  Tensor b;
  std::string precision_name;
  std::optional<ScalarType> out_dtype;

  Precision precision = Precision::fp32;
};

}  // namespace mirgemm::ops
