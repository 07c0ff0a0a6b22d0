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
    quantize_weight,
    transpose_weight,
)
from mirgemm._training.products import product, weight_gradient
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
    a, b = quantize_rows(routes.gather(x), recipe), quantize_weight(weight, recipe)
    return routes.combine(product(a, b, routes.offsets, x.dtype, bias))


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
        x_fp8, x_t = quantize_both_ways(x, recipe, routes, as_is=True, transposed=needs_weight)
        assert x_fp8 is not None
        weight_fp8 = quantize_weight(weight, recipe)
        codes, scale, ctx.block = x_t or (None, None, None)
        weight_scale = weight_fp8.scale if recipe == "tensor" else None  # the transpose's too
        # The weight is there anyway. An FP8 copy would take memory, and FSDP2 could not free it.
        ctx.save_for_backward(codes, scale, weight, weight_scale, *routes.tensors())
        ctx.recipe, ctx.gathers = recipe, routes.gathers
        return routes.combine(product(x_fp8, weight_fp8, routes.offsets, x.dtype, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        codes, scale, weight, weight_scale, offsets, tokens, places = ctx.saved_tensors
        routes = Routes(offsets, tokens, places, gathers=not ctx.gathers)
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        grad_fp8, grad_t = quantize_both_ways(
            grad, ctx.recipe, routes, as_is=needs_x, transposed=needs_weight
        )
        grad_x = grad_weight = None
        if grad_fp8 is not None:
            weight_t = transpose_weight(weight, ctx.recipe, weight_scale)
            grad_x = routes.combine(product(grad_fp8, weight_t, offsets, grad.dtype))
            del grad_fp8, weight_t  # before the weight's gradient takes its memory
        if grad_t is not None:
            x_t = Operand(codes, scale, ctx.block)
            grad_weight = weight_gradient(grad_t, x_t, offsets, weight.dtype)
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
