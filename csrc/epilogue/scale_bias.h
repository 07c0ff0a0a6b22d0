// What happens to an accumulator before it is rounded to y's type. Every back end's epilogue calls
// one of these operations, and only moves the values.
#pragma once

#include <cmath>

#include "core/math.h"

namespace mirgemm::epilogue {

// For tiled_mm.
struct Identity {
  static constexpr bool kHasOperands = false;  // scales and a bias, which the kernel must fetch
};

// The CPU back end has its own, for vectors.
struct ScalarMath {
  MIRGEMM_HD static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
};

// acc * w_scale * x_scale + bias, for the scales that do not vary along K. They are applied one
// after the other, as their product alone might underflow where the result does not.
struct ScaleBias {
  static constexpr bool kHasOperands = true;

  template <typename Math = ScalarMath, typename Value>
  MIRGEMM_HD static Value apply(Value acc, Value w_scale, Value x_scale, Value bias) {
    return Math::multiply_add(acc * w_scale, x_scale, bias);
  }

  // For a float x, which has no scale.
  MIRGEMM_HD static float apply(float acc, float w_scale, float bias) {
    return ScalarMath::multiply_add(acc, w_scale, bias);
  }

  // In two passes, for a kernel that leaves out each one that the call has no operands for.
  MIRGEMM_HD static float scale(float acc, float w_scale, float x_scale) {
    return acc * w_scale * x_scale;
  }
  MIRGEMM_HD static float add_bias(float scaled, float bias) { return scaled + bias; }
};

}  // namespace mirgemm::epilogue
