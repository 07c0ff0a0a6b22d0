// The activations that a fused operator can apply. epilogue/activation.h computes them.
#pragma once

#include <cstdint>

namespace mirgemm {

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh };

}  // namespace mirgemm
