"""Quantizes a product's operands, in the layout that FP8 tensor cores need.

That is K-major: dense along K, the dimension that the product sums over. A layer's three products
sum over three different dimensions, so each tensor is needed both as it is and transposed.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from mirgemm._autograd.routing import repeat_by_expert
from mirgemm._fused_ops import gated_quantize
from mirgemm._ops import Block, dequantize, quantize
from mirgemm._sizes import is_certain
from mirgemm._training.routes import Routes
from mirgemm._training_ops import quantize_dual

TrainingRecipe: TypeAlias = Literal["row", "block", "tensor"]

_GROUP, _SQUARE = (1, 128), (128, 128)
_ROW_BYTES = 16  # TMA reads only rows that start a multiple of this apart
_MMA_K = 32  # tensor cores cannot change scales within this many terms of a sum


class Operand(NamedTuple):
    codes: Tensor
    scale: Tensor | None
    block: Block | None


def quantize_rows(x: Tensor, recipe: TrainingRecipe) -> Operand:
    """For an input or a gradient."""
    form = form_of(recipe)
    return Operand(*quantize(_k_major(x), **form), form["block"])


def quantize_weight(weight: Tensor, recipe: TrainingRecipe) -> Operand:
    if recipe == "row":
        return quantize_rows(weight, recipe)
    # For scales that span rows, this operator's tiles are faster than quantize's teams.
    block = _SQUARE if recipe == "block" else None
    codes, scale, *_ = quantize_dual(weight, block, per_tensor=block is None, transposed=False)
    return Operand(codes, scale, block)


def transpose_weight(
    weight: Tensor, recipe: TrainingRecipe, scale: Tensor | None = None
) -> Operand:
    """``quantize_weight`` of its transpose. A tensor scale that is known spares a pass."""
    block = _SQUARE if recipe == "block" else None
    per_tensor = recipe == "tensor" and scale is None
    *_, codes, scale = quantize_dual(weight, block, scale, per_tensor=per_tensor, as_is=False)
    return Operand(codes, scale, block)


def quantize_both_ways(
    x: Tensor, recipe: TrainingRecipe, routes: Routes, *, as_is: bool, transposed: bool
) -> tuple[Operand | None, Operand | None]:
    """``quantize_rows`` of a product's rows and of their transpose, each if asked for."""
    if not transposed:
        return quantize_alone(routes.gather(x), recipe) if as_is else None, None
    dual = quantize_dual(
        as_matrix(x), offsets=routes.offsets, index=routes.sources(), as_is=as_is, **form_of(recipe)
    )
    _, own_t = operands_of(dual, recipe)
    return _with_rows_of(x, *dual[:2], own_t.block) if as_is else None, own_t


def quantize_alone(x: Tensor, recipe: TrainingRecipe) -> Operand:
    """``quantize_rows``, by an operator that a SwiGLU can be fused into, if that is as fast."""
    if recipe != "block":
        return quantize_rows(x, recipe)
    codes, scale, *_ = quantize_dual(as_matrix(x), _GROUP, transposed=False)
    return _with_rows_of(x, codes, scale, _GROUP)


def form_of(recipe: TrainingRecipe) -> dict[str, Any]:
    """The keywords of ``quantize_dual`` and its fused forms, for an input or a gradient."""
    return {"block": _GROUP if recipe == "block" else None, "per_tensor": recipe == "tensor"}


def operands_of(dual: Sequence[Tensor], recipe: TrainingRecipe) -> tuple[Operand, Operand]:
    block = form_of(recipe)["block"]
    return Operand(dual[0], dual[1], block), Operand(dual[2], dual[3], block)


def frozen_operands(
    grad: Tensor, weight: Operand, offsets: Tensor | None, recipe: TrainingRecipe
) -> tuple[Operand, Operand]:
    """Those of ``grad @ W`` for an FP8 weight, which is not rounded again if that can be helped."""
    codes, scale, block = weight
    if scale is not None and block is not None:
        if block[0] % _MMA_K:
            return quantize_rows(grad, recipe), transpose_weight(dequantize(*weight), recipe)
        scale, block = scale.mT, (block[1], block[0])
    elif scale is not None and scale.numel() not in (1, math.prod(codes.shape[:-2])):
        # A row's scale would change with every term of the sum, so the gradient takes it.
        factors = scale.float().reshape(codes.shape[:-1])
        if offsets is not None:
            factors = repeat_by_expert(factors, offsets, grad.shape[0])
        return _quantize_product(grad, factors, recipe), Operand(_transposed(codes), None, None)
    return quantize_alone(grad, recipe), Operand(_transposed(codes), scale, block)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _with_rows_of(x: Tensor, codes: Tensor, scale: Tensor, block: Block | None) -> Operand:
    """A product then has x's leading sizes. A view of it could not be written to in place."""
    if x.dim() == 2:
        return Operand(codes, scale, block)
    scale = scale if scale.dim() == 0 else scale.view(*x.shape[:-1], scale.shape[1])
    return Operand(codes.view(*x.shape[:-1], codes.shape[1]), scale, block)


def _quantize_product(grad: Tensor, factors: Tensor, recipe: TrainingRecipe) -> Operand:
    """``quantize_rows(grad * factors)``, in one pass where an operator can do that."""
    is_aligned = is_certain(grad.shape[-1] % _ROW_BYTES == 0)
    if recipe == "tensor" or grad.dtype != torch.bfloat16 or not is_aligned:
        return quantize_rows(grad * factors, recipe)
    # bfloat16 has the factors' range, and rounds them 32 times more finely than e4m3 will.
    up, block = factors.bfloat16().expand_as(grad), _GROUP if recipe == "block" else None
    return Operand(*gated_quantize(grad, up, activation="none", block=block), block)


def _transposed(codes: Tensor) -> Tensor:
    return _k_major(codes.view(torch.uint8).mT).view(codes.dtype)


def _k_major(x: Tensor) -> Tensor:
    """Pads K with zeros, which change no scale and no sum, so that FP8 rows will be aligned."""
    padding = -x.shape[-1] % _ROW_BYTES
    return (x if is_certain(padding == 0) else pad(x, (0, padding))).contiguous()
