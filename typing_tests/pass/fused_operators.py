"""Checked by mypy and never run: what users' type checkers see of the fused operators."""

# mypy: disallow-any-expr

import torch
from torch import Tensor
from typing_extensions import assert_type

import mirgemm

x = torch.randn(4, 256)
w, scale = mirgemm.quantize(x)

assert_type(mirgemm.fp8_multi_mm(x, [w, w]), list[Tensor])
assert_type(
    mirgemm.fp8_multi_mm(x, (w, w), None, [scale, scale], [None, x[0]], act_quant="token"),
    list[Tensor],
)

assert_type(mirgemm.fp8_fused_mm(x, w, up=w, residual=x, activation="silu"), Tensor)
assert_type(
    mirgemm.fp8_fused_mm_quantize(x, w, activation="gelu_tanh", merged=True, out_block=(1, 128)),
    tuple[Tensor, Tensor],
)

assert_type(
    mirgemm.norm_quantize(x, x[0], residual=x, norm="layer", eps=1e-5, weight_offset=1),
    tuple[Tensor, Tensor, Tensor],
)
assert_type(mirgemm.gated_quantize(x, x, activation="gelu", pow2=True), tuple[Tensor, Tensor])

assert_type(
    mirgemm.fp8_experts(x, x.long(), x, w, w, scale, scale, gate="interleaved", limit=7, alpha=1.7),
    Tensor,
)
