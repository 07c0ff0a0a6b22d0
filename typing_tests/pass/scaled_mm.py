"""Checked by mypy and never run: what users' type checkers see of scaled_mm."""

# mypy: disallow-any-expr

import torch
from torch import Tensor
from typing_extensions import assert_type

import mirgemm

a, scale = mirgemm.quantize(torch.randn(4, 256), per_tensor=True)

assert_type(mirgemm.scaled_mm(a, a.t(), scale, scale), Tensor)
assert_type(mirgemm.scaled_mm(a, a.t(), scale, scale, None, None, torch.bfloat16, True), Tensor)
assert_type(
    mirgemm.scaled_mm(
        input=a,
        mat2=a.t(),
        scale_a=scale,
        scale_b=scale,
        bias=torch.zeros(4),
        scale_result=scale,
        out_dtype=torch.float32,
        use_fast_accum=True,
        out=torch.empty(4, 4),
    ),
    Tensor,
)
