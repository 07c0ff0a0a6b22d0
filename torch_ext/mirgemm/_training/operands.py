"""Quantizes a product's operands, in the layout that FP8 tensor cores need.

That is K-major: dense along K, the dimension that the product sums over. A layer's three products
sum over three different dimensions, so each tensor is needed both as it is and transposed.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from mirgemm._autograd.routing import repeat_by_expert
from mirgemm._fusing.quantization import is_certain
from mirgemm._ops import Block, dequantize, quantize

TrainingRecipe: TypeAlias = Literal["row", "block", "tensor"]

BLOCK_SIDE = 128
_ROW_BYTES = 16  # TMA reads only rows that start a multiple of this apart
_MMA_K = 32  # tensor cores cannot change scales within this many terms of a sum


class Operand(NamedTuple):
    codes: Tensor
    scale: Tensor | None
    block: Block | None


def quantize_rows(x: Tensor, recipe: TrainingRecipe) -> Operand:
    """For an input or a gradient, or the transpose of one."""
    return _quantize(x, recipe, (1, BLOCK_SIDE))


def quantize_weight(weight: Tensor, recipe: TrainingRecipe) -> Operand:
    return _quantize(weight, recipe, (BLOCK_SIDE, BLOCK_SIDE))


def quantize_both_ways(
    x: Tensor, recipe: TrainingRecipe, *, as_is: bool, transposed: bool
) -> tuple[Operand | None, Operand | None]:
    """``quantize_rows`` of ``[..., K]`` and of its transpose, ``[K, T]``, each if asked for."""
    return (
        quantize_rows(x, recipe) if as_is else None,
        quantize_rows(as_matrix(x).mT, recipe) if transposed else None,
    )


def frozen_operands(
    grad: Tensor, weight: Operand, offsets: Tensor | None, recipe: TrainingRecipe
) -> tuple[Operand, Operand]:
    """Those of ``grad @ W`` for an FP8 weight, which is not rounded again if that can be helped."""
    codes, scale, block = weight
    if scale is not None and block is not None:
        if block[0] % _MMA_K:
            return quantize_rows(grad, recipe), quantize_weight(dequantize(*weight).mT, recipe)
        scale, block = scale.mT, (block[1], block[0])
    elif scale is not None and scale.numel() not in (1, math.prod(codes.shape[:-2])):
        # A row's scale would change with every term of the sum, so the gradient takes it.
        factors = scale.float().reshape(codes.shape[:-1])
        if offsets is not None:
            factors = repeat_by_expert(factors, offsets, grad.shape[0])
        grad, scale = grad * factors, None
    transposed = _k_major(codes.view(torch.uint8).mT).view(codes.dtype)
    return quantize_rows(grad, recipe), Operand(transposed, scale, block)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _quantize(x: Tensor, recipe: TrainingRecipe, block: Block) -> Operand:
    cell = block if recipe == "block" else None
    codes, scale = quantize(_k_major(x), cell, per_tensor=recipe == "tensor")
    return Operand(codes, scale, cell)


def _k_major(x: Tensor) -> Tensor:
    """Pads K with zeros, which change no scale and no sum, so that FP8 rows will be aligned."""
    padding = -x.shape[-1] % _ROW_BYTES
    return (x if is_certain(padding == 0) else pad(x, (0, padding))).contiguous()
