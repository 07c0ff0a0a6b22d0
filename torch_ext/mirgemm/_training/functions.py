"""The autograd functions. Experts have offsets, and only a linear layer may have a bias.

They define no ``jvp`` and no ``setup_context``, so PyTorch refuses forward mode and ``torch.func``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mirgemm._fakes.checks import fail
from mirgemm._training.operands import (
    Operand,
    TrainingRecipe,
    as_matrix,
    frozen_operands,
    quantize_both_ways,
    quantize_rows,
    quantize_weight,
)
from mirgemm._training.products import grouped_weight_gradient, product, weight_gradient


def output_of(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, recipe: TrainingRecipe
) -> Tensor:
    """The bits that ``Trained`` gives, for a call that needs no gradient."""
    a, b = quantize_rows(x, recipe), quantize_weight(weight, recipe)
    return product(a, b, offsets, x.dtype, bias)


class Trained(torch.autograd.Function):
    """A float weight's three products."""

    apply: Callable[[Tensor, Tensor, Tensor | None, Tensor | None, TrainingRecipe], Tensor]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        recipe: TrainingRecipe,
    ) -> Tensor:
        x_fp8, x_t = quantize_both_ways(x, recipe, as_is=True, transposed=ctx.needs_input_grad[1])
        assert x_fp8 is not None
        codes, scale, ctx.block = x_t or (None, None, None)
        # The weight is there anyway. An FP8 copy would take memory, and FSDP2 could not free it.
        ctx.save_for_backward(codes, scale, weight, offsets)
        ctx.recipe = recipe
        return product(x_fp8, quantize_weight(weight, recipe), offsets, x.dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        codes, scale, weight, offsets = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_fp8, grad_t = quantize_both_ways(
            grad, ctx.recipe, as_is=needs_x, transposed=needs_weight
        )
        grad_x = grad_weight = None
        if grad_fp8 is not None:
            grad_x = product(grad_fp8, quantize_weight(weight.mT, ctx.recipe), offsets, grad.dtype)
        if grad_t is not None:
            x_t = Operand(codes, scale, ctx.block)
            if offsets is None:
                grad_weight = weight_gradient(grad_t, x_t, weight.dtype)
            else:
                grad_weight = grouped_weight_gradient(grad_t, x_t, offsets, weight.dtype)
        return grad_x, grad_weight, _bias_gradient(grad) if needs_bias else None, None, None


class Frozen(torch.autograd.Function):
    """An FP8 weight's own forward pass, ``run(x, bias)``, with an FP8 product as its backward."""

    apply: Callable[..., Tensor]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        run: Callable[[Tensor, Tensor | None], Tensor],
        weight: Operand,
        offsets: Tensor | None,
        recipe: TrainingRecipe,
    ) -> Tensor:
        ctx.save_for_backward(weight.codes, weight.scale, offsets)
        ctx.block, ctx.recipe = weight.block, recipe
        return run(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        codes, scale, offsets = ctx.saved_tensors
        a, b = frozen_operands(grad, Operand(codes, scale, ctx.block), offsets, ctx.recipe)
        grad_bias = _bias_gradient(grad) if ctx.needs_input_grad[1] else None
        return product(a, b, offsets, grad.dtype), grad_bias, None, None, None, None


def _bias_gradient(grad: Tensor) -> Tensor:
    return as_matrix(grad).sum(0, dtype=torch.float32)  # autograd casts it to the dtype of the bias


def _refuse_double_backward() -> None:
    """``once_differentiable`` would drop terms silently if the incoming gradient is a constant."""
    if torch.is_grad_enabled():
        fail(
            "a layer that trains in FP8 has no second derivative, so create_graph must be False; "
            "put the layer in enable_fp8_training's skip"
        )
