"""Checked by mypy and never run: what users' type checkers see of the operators for training."""

# mypy: disallow-any-expr

import torch
from torch import Tensor
from typing_extensions import assert_type

import mirgemm

x, offsets = torch.randn(4, 256), torch.ones(1).long()

assert_type(
    mirgemm.quantize_dual(x, (1, 128), offsets=offsets, index=offsets, as_is=False),
    tuple[Tensor, Tensor, Tensor, Tensor],
)
q, scale, q_t, scale_t = mirgemm.quantize_dual(x, per_tensor=True)

assert_type(mirgemm.swiglu_quantize_dual(x, x, (1, 128)), tuple[Tensor, Tensor, Tensor, Tensor])
assert_type(
    mirgemm.swiglu_grad_quantize_dual(x, x, x, per_tensor=True),
    tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor],
)
assert_type(
    mirgemm.merged_swiglu_grad_quantize_dual(x, x, x, None, offsets, x[:, 0], recomputes=True),
    tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor],
)

assert_type(mirgemm.fp8_wgrad(q_t, q_t, scale_t, scale_t), Tensor)
assert_type(
    mirgemm.fp8_wgrad(q_t, q_t, scale_t, scale_t, offsets, block=(1, 128), out_dtype=x.dtype),
    Tensor,
)
