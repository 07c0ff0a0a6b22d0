"""Checked by mypy and never run: what users' type checkers see of the operators."""

# mypy: disallow-any-expr

import torch
from torch import Tensor
from typing_extensions import assert_type

import mirgemm

assert_type(mirgemm.__version__, str)

x = torch.randn(4, 256)

assert_type(mirgemm.quantize(x), tuple[Tensor, Tensor])
assert_type(mirgemm.quantize(x, scale=torch.ones(())), tuple[Tensor, Tensor])
assert_type(
    mirgemm.quantize(x, per_tensor=True, dtype=torch.float8_e5m2, pow2=True, amax_limit=1200),
    tuple[Tensor, Tensor],
)
w, w_scale = mirgemm.quantize(x, (128, 128))

assert_type(mirgemm.dequantize(w), Tensor)
assert_type(mirgemm.dequantize(w, w_scale, (128, 128), dtype=torch.float32), Tensor)

assert_type(mirgemm.tiled_mm(x, x), Tensor)
assert_type(mirgemm.tiled_mm(x, x, precision="tf32", out_dtype=torch.bfloat16), Tensor)

offsets = torch.full((1,), 4)
assert_type(mirgemm.fp8_grouped_mm(x, w[None], offsets), Tensor)
assert_type(
    mirgemm.fp8_grouped_mm(
        x, w[None], offsets, None, w_scale[None], w_block=(128, 128), act_quant="group"
    ),
    Tensor,
)

assert_type(mirgemm.fp8_mm(x, w), Tensor)
assert_type(
    mirgemm.fp8_mm(
        x,
        w,
        None,
        w_scale,
        torch.zeros(4),
        x_block=(1, 128),
        w_block=(128, 128),
        w_scale_divides=True,
        act_quant="group",
        act_pow2=True,
        act_amax_limit=1200.0,
        out_dtype=torch.float16,
        accum="invariant",
    ),
    Tensor,
)
