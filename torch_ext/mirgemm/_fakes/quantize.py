"""The fake kernels of quantize and dequantize."""

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, ScaleNames, fail


def fake_quantize(
    x: Tensor,
    block: list[int] | None = None,
    scale: Tensor | None = None,
    *,
    per_tensor: bool = False,
    dtype: torch.dtype | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = dtype or torch.float8_e4m3fn
    checks.check_given("x", x)
    checks.check_same_device("scale", scale, "x", x)
    checks.check_dtype("x", x.dtype, FLOAT_TYPES)
    checks.check_rows_and_columns("x", x)
    checks.check_dtype("dtype", dtype, FP8_TYPES)
    checks.check_amax_limit("amax_limit", amax_limit)
    if per_tensor and block is not None:
        fail(f"block must be None with per_tensor=True, got {block}")

    if scale is not None:
        if per_tensor:
            fail("per_tensor must be False with a given scale, got True")
        if pow2:
            fail("pow2 must be False with a given scale, got True")
        if amax_limit is not None:
            fail(f"amax_limit must be None with a given scale, got {amax_limit:g}")
        checks.check_scale(ScaleNames("x", "scale", "block"), x, scale, block)
        scale_shape = list(scale.shape)
    elif block is not None:
        checks.check_block("block", block, "x", x)
        scale_shape = checks.grid_shape(x.shape, block)
    else:
        scale_shape = [] if per_tensor else [*x.shape[:-1], 1]
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(scale_shape, dtype=torch.float32)


def fake_dequantize(
    q: Tensor,
    scale: Tensor | None = None,
    block: list[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or torch.bfloat16
    checks.check_given("q", q)
    checks.check_same_device("scale", scale, "q", q)
    checks.check_dtype("q", q.dtype, FP8_TYPES)
    checks.check_rows_and_columns("q", q)
    checks.check_dtype("dtype", dtype, FLOAT_TYPES)
    checks.check_scale(ScaleNames("q", "scale", "block"), q, scale, block)
    return q.new_empty(q.shape, dtype=dtype)
