"""The products of a training step, on inputs and gradients that are quantized already."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirgemm._fakes.checks import FLOAT_TYPES, check_dtype
from mirgemm._ops import fp8_grouped_mm, fp8_mm
from mirgemm._training.operands import Operand, TrainingRecipe, quantize_weight, transpose_weight
from mirgemm._training.routes import Routes
from mirgemm._training_ops import fp8_wgrad


def product(
    a: Operand, b: Operand, offsets: Tensor | None, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """``a @ b.mT + bias``. With offsets, each expert has some rows of a, and a matrix of b."""
    options: dict[str, Any] = {"x_block": a.block, "w_block": b.block, "out_dtype": dtype}
    if offsets is None:
        return fp8_mm(a.codes, b.codes, a.scale, b.scale, bias, **options)
    return fp8_grouped_mm(a.codes, b.codes, offsets, a.scale, b.scale, bias, **options)


class Saved(NamedTuple):
    """What a product with a float weight keeps for its backward pass.

    The weight is there anyway. An FP8 copy would take memory, and FSDP2 could not free it.
    """

    weight: Tensor
    tensor_scale: Tensor | None  # the weight's, and so its transpose's too
    x_t: Tensor | None  # if the weight needs a gradient
    x_t_scale: Tensor | None


def forward_product(
    inputs: tuple[Operand | None, Operand | None],
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes,
    recipe: TrainingRecipe,
    dtype: torch.dtype,
) -> tuple[Tensor, Saved]:
    """``inputs`` are x as it is and transposed."""
    check_dtype("weight", weight.dtype, FLOAT_TYPES)
    x, x_t = inputs
    assert x is not None
    weight_fp8 = quantize_weight(weight, recipe)
    tensor_scale = weight_fp8.scale if recipe == "tensor" else None
    codes, scale, _ = x_t or (None, None, None)
    y = routes.combine(product(x, weight_fp8, routes.offsets, dtype, bias))
    return y, Saved(weight, tensor_scale, codes, scale)


def input_gradient(
    grad: Operand | None, saved: Saved, routes: Routes, recipe: TrainingRecipe, dtype: torch.dtype
) -> Tensor | None:
    if grad is None:
        return None
    weight_t = transpose_weight(saved.weight, recipe, saved.tensor_scale)
    rows = product(grad, weight_t, routes.offsets, dtype)
    del weight_t  # a step's peak would otherwise be here
    return routes.combine(rows)


def weight_gradient(grad_t: Operand | None, saved: Saved, routes: Routes) -> Tensor | None:
    """From ``[N, T]`` and ``[K, T]`` to ``[N, K]``, or with offsets to ``[E, N, K]``."""
    if grad_t is None:
        return None
    assert grad_t.scale is not None
    assert saved.x_t is not None
    assert saved.x_t_scale is not None
    tensors = grad_t.codes, saved.x_t, grad_t.scale, saved.x_t_scale, routes.offsets
    return fp8_wgrad(*tensors, block=grad_t.block, out_dtype=saved.weight.dtype)
