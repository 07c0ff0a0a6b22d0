"""The autograd functions. Experts have offsets, and only a linear layer may have a bias.

They define no ``jvp`` and no ``setup_context``, so PyTorch refuses forward mode and ``torch.func``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mirgemm._autograd.first_order import guard_of, refuse_double_backward
from mirgemm._training.operands import (
    Operand,
    TrainingRecipe,
    as_matrix,
    frozen_operands,
    quantize_both_ways,
    quantize_rows,
)
from mirgemm._training.products import (
    Saved,
    forward_product,
    input_gradient,
    product,
    weight_gradient,
)
from mirgemm._training.routes import Routes


def trained(
    x: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, recipe: TrainingRecipe
) -> Tensor:
    """The product with a float weight. It and both of its gradients run in FP8."""
    return _Trained.apply(x, weight, bias, guard_of(x, weight, bias), routes, recipe)


def frozen(
    run: Callable[[Tensor, Tensor | None], Tensor],
    x: Tensor,
    weight: Operand,
    bias: Tensor | None,
    offsets: Tensor | None,
    recipe: TrainingRecipe,
) -> Tensor:
    """``run(x, bias)``, which is the product with an FP8 weight. x's gradient runs in FP8."""
    return _Frozen.apply(x, weight, bias, guard_of(x, None, bias), offsets, recipe, run)


def output_of(
    x: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, recipe: TrainingRecipe
) -> Tensor:
    """The bits that ``trained`` gives, for a call that needs no gradient."""
    inputs = quantize_rows(routes.gather(x), recipe), None
    return forward_product(inputs, weight, bias, routes, recipe, x.dtype)[0]


class _Trained(torch.autograd.Function):
    apply: Callable[..., Tensor]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        guard: Tensor | None,
        routes: Routes,
        recipe: TrainingRecipe,
    ) -> Tensor:
        needs_weight = ctx.needs_input_grad[1]
        inputs = quantize_both_ways(x, recipe, routes, as_is=True, transposed=needs_weight)
        y, saved = forward_product(inputs, weight, bias, routes, recipe, x.dtype)
        ctx.save_for_backward(*saved, *routes.tensors())
        ctx.recipe, ctx.gathers = recipe, routes.gathers
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        *kept, offsets, tokens, places = ctx.saved_tensors
        saved, routes = Saved(*kept), Routes(offsets, tokens, places, ctx.gathers).reversed()
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        grad_fp8, grad_t = quantize_both_ways(
            grad, ctx.recipe, routes, as_is=needs_x, transposed=needs_weight
        )
        grad_x = input_gradient(grad_fp8, saved, routes, ctx.recipe, grad.dtype)
        del grad_fp8  # before the weight's gradient takes its memory
        grad_weight = weight_gradient(grad_t, saved, routes)
        return grad_x, grad_weight, *_for_bias_and_guard(ctx, grad), None, None


class _Frozen(torch.autograd.Function):
    apply: Callable[..., Tensor]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Operand,
        bias: Tensor | None,
        guard: Tensor | None,
        offsets: Tensor | None,
        recipe: TrainingRecipe,
        run: Callable[[Tensor, Tensor | None], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(weight.codes, weight.scale, offsets)
        ctx.block, ctx.recipe = weight.block, recipe
        return run(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        codes, scale, offsets = ctx.saved_tensors
        a, b = frozen_operands(grad, Operand(codes, scale, ctx.block), offsets, ctx.recipe)
        grad_x = product(a, b, offsets, grad.dtype)
        return grad_x, None, *_for_bias_and_guard(ctx, grad), None, None, None


def _for_bias_and_guard(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    needs_bias, has_guard = ctx.needs_input_grad[2:4]
    # Autograd casts the sum to the dtype of the bias.
    grad_bias = as_matrix(grad).sum(0, dtype=torch.float32) if needs_bias else None
    return grad_bias, grad.new_empty(0) if has_guard else None
