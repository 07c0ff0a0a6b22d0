// The activations, for host and device. None has a branch, and on a GPU none takes more than two
// instructions of the special function unit.
//
// The error is about 2^-22 |x|. Unlike 1 + erf(x) or 1 + tanh(x), these forms do not cancel, so
// small negative results keep their leading digits too. As in PyTorch, -inf gives NaN.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "core/math.h"

namespace mirgemm::epilogue {
namespace detail {

// On a GPU, these two flush subnormal results to zero. CUDA's intrinsics spend three more
// instructions each to keep them.
MIRGEMM_HD float power_of_two(float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return exp2f(exponent);
#endif
}

MIRGEMM_HD float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1.0F / value;
#endif
}

// sigmoid(z) is 1 / (1 + 2^(kSigmoidExponent * z)).
inline constexpr float kSigmoidExponent = -1.44269504F;

MIRGEMM_HD float sigmoid(float z) { return reciprocal(1.0F + power_of_two(kSigmoidExponent * z)); }

// The chance that a standard normal variable exceeds a >= 0, within 6e-8. The polynomial is a
// weighted minimax fit of its logarithm on [0, 6], and goes on falling, so `a` needs no clamp.
MIRGEMM_HD float normal_tail(float a) {
  float log2_tail = -8.46546584e-07F;
  log2_tail = (log2_tail * a) + 1.49260495e-05F;
  log2_tail = (log2_tail * a) - 6.94175833e-05F;
  log2_tail = (log2_tail * a) - 4.12706635e-04F;
  log2_tail = (log2_tail * a) + 7.40393484e-03F;
  log2_tail = (log2_tail * a) - 5.27095385e-02F;
  log2_tail = (log2_tail * a) - 4.59148228e-01F;
  log2_tail = (log2_tail * a) - 1.15111053F;
  return power_of_two((log2_tail * a) - 1.0F);
}

}  // namespace detail

template <Activation kActivation>
MIRGEMM_HD float activate(float x) {
  if constexpr (kActivation == Activation::silu) {
    return x * detail::sigmoid(x);
  } else if constexpr (kActivation == Activation::gelu) {
    const float tail = detail::normal_tail(fabsf(x));
    return x * (x > 0 ? 1.0F - tail : tail);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), and u is sqrt(2 / pi) * (x + 0.044715 x^3).
    constexpr float kLinear = detail::kSigmoidExponent * 2 * 0.797884561F;
    constexpr float kCubic = kLinear * 0.044715F;
    return x * detail::reciprocal(1.0F + detail::power_of_two(x * ((x * x * kCubic) + kLinear)));
  } else {
    return x;
  }
}

template <Activation kActivation, typename Values>
MIRGEMM_HD void activate_all(Values& values) {
#ifdef __CUDA_ARCH__
#pragma unroll  // or a long array would leave the registers
#endif
  for (float& value : values) value = activate<kActivation>(value);
}

// For an activation that is chosen at run time: one branch serves all the values of an array.
template <typename Values>
MIRGEMM_HD void activate_all(Activation activation, Values& values) {
  switch (activation) {
    case Activation::none: break;
    case Activation::silu: activate_all<Activation::silu>(values); break;
    case Activation::gelu: activate_all<Activation::gelu>(values); break;
    case Activation::gelu_tanh: activate_all<Activation::gelu_tanh>(values); break;
  }
}

}  // namespace mirgemm::epilogue
