"""The products of a training step, on operands that are quantized already."""

from typing import Any

import torch
from torch import Tensor

from mirgemm._ops import fp8_grouped_mm, fp8_mm
from mirgemm._training.operands import Operand
from mirgemm._training_ops import fp8_wgrad


def product(
    a: Operand, b: Operand, offsets: Tensor | None, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """``a @ b.mT + bias``. With offsets, each expert has some rows of a, and a matrix of b."""
    options: dict[str, Any] = {"x_block": a.block, "w_block": b.block, "out_dtype": dtype}
    if offsets is None:
        return fp8_mm(a.codes, b.codes, a.scale, b.scale, bias, **options)
    return fp8_grouped_mm(a.codes, b.codes, offsets, a.scale, b.scale, bias, **options)


def weight_gradient(
    grad_t: Operand, x_t: Operand, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """From ``[N, T]`` and ``[K, T]`` to ``[N, K]``, or with offsets to ``[E, N, K]``."""
    assert grad_t.scale is not None
    assert x_t.scale is not None
    return fp8_wgrad(
        grad_t.codes, x_t.codes, grad_t.scale, x_t.scale, offsets, block=x_t.block, out_dtype=dtype
    )
