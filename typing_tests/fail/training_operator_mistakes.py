"""Calls of the operators for training that a type checker must refuse."""

import torch

import mirgemm

x = torch.randn(4, 256)

# Both results come back, each with its scale.
q, scale = mirgemm.quantize_dual(x)  # E: Too many values to unpack (2 expected, 4 provided)  [misc]

# A block is a pair of ints.
mirgemm.quantize_dual(x, 128)  # E: Argument 2 to "quantize_dual" has incompatible type "int"; expected "tuple[int, int] | None"  [arg-type]

# A weight's gradient takes both scales.
mirgemm.fp8_wgrad(x, x, x)  # E: Missing positional argument "x_scale" in call to "fp8_wgrad"  [call-arg]

# A SwiGLU has two operands, and its gradient three.
mirgemm.swiglu_quantize_dual(x)  # E: Missing positional argument "up" in call to "swiglu_quantize_dual"  [call-arg]
mirgemm.swiglu_grad_quantize_dual(x, x)  # E: Missing positional argument "up" in call to "swiglu_grad_quantize_dual"  [call-arg]

# The merged gradient has three more results.
q, scale, q_t, scale_t = mirgemm.merged_swiglu_grad_quantize_dual(x, x, x)  # E: Too many values to unpack (4 expected, 7 provided)  [misc]
