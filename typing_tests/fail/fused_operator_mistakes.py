"""Calls of the fused operators that a type checker must refuse."""

import torch

import mirgemm

x = torch.randn(4, 256)
w, scale = mirgemm.quantize(x)

# Several weights come in a sequence, and so do their scales.
mirgemm.fp8_multi_mm(x, w)  # E: Argument 2 to "fp8_multi_mm" has incompatible type "Tensor"; expected "Sequence[Tensor]"  [arg-type]
mirgemm.fp8_multi_mm(x, [w], w_scale=scale)  # E: Argument "w_scale" to "fp8_multi_mm" has incompatible type "Tensor"; expected "Sequence[Tensor | None]"  [arg-type]

# Options are literals.
mirgemm.fp8_fused_mm(x, w, activation="relu")  # E: Argument "activation" to "fp8_fused_mm" has incompatible type "Literal['relu']"; expected "Literal['none', 'silu', 'gelu', 'gelu_tanh']"  [arg-type]
mirgemm.norm_quantize(x, norm="group")  # E: Argument "norm" to "norm_quantize" has incompatible type "Literal['group']"; expected "Literal['rms', 'layer']"  [arg-type]

# A block is a pair of ints.
mirgemm.fp8_fused_mm_quantize(x, w, out_block=128)  # E: Argument "out_block" to "fp8_fused_mm_quantize" has incompatible type "int"; expected "tuple[int, int] | None"  [arg-type]
mirgemm.gated_quantize(x, block=128)  # E: Argument "block" to "gated_quantize" has incompatible type "int"; expected "tuple[int, int] | None"  [arg-type]

# The sum comes back even without a residual.
q, q_scale = mirgemm.norm_quantize(x)  # E: Too many values to unpack (2 expected, 3 provided)  [misc]

# An expert block says how its gate lies, and has a block for each stack.
mirgemm.fp8_experts(x, x, x, w, w, gate=False)  # E: Argument "gate" to "fp8_experts" has incompatible type "Literal[False]"; expected "Literal['halves', 'interleaved', 'none']"  [arg-type]
mirgemm.fp8_experts(x, x, x, w, w, down_block=128)  # E: Argument "down_block" to "fp8_experts" has incompatible type "int"; expected "tuple[int, int] | None"  [arg-type]
