// The activations that a fused operator can apply. epilogue/activation.h computes them.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/math.h"

namespace mirgemm {

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh };

// A clamped gate is activation(alpha * min(gate, limit)) / alpha * (clamp(up, ±limit) + up_offset).
// With SiLU, the first factor is gate * sigmoid(alpha * gate). A NaN stays one.
struct Clamp {
  float limit = INFINITY;
  float alpha = 1;
  float inverse_alpha = 1;
  float up_offset = 0;

  [[nodiscard]] MIRGEMM_HD bool exists() const {
    return limit != INFINITY || alpha != 1 || up_offset != 0;
  }

  // What to activate, and what to multiply that by.
  [[nodiscard]] MIRGEMM_HD float of_gate(float gate) const { return capped(gate) * alpha; }
  [[nodiscard]] MIRGEMM_HD float of_up(float up) const {
    return ((up < -limit ? -limit : capped(up)) + up_offset) * inverse_alpha;
  }

  [[nodiscard]] MIRGEMM_HD float capped(float value) const { return value > limit ? limit : value; }
};

}  // namespace mirgemm
