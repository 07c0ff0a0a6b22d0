"""A block of experts with a SwiGLU, as one autograd function.

Neither its hidden values nor the gradients of its gate and up are ever stored as floats. The
backward pass reads the gate and up anyway, so it computes the hidden values again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mirgemm._autograd.first_order import guard_of, refuse_double_backward
from mirgemm._fakes.dual_quantize import HALF_TYPES, STEP_ROWS
from mirgemm._fused_ops import gated_quantize
from mirgemm._sizes import is_certain
from mirgemm._training.operands import (
    Operand,
    TrainingRecipe,
    form_of,
    operands_of,
    quantize_both_ways,
)
from mirgemm._training.products import Saved, forward_product, input_gradient, weight_gradient
from mirgemm._training.routes import Routes
from mirgemm._training_ops import merged_swiglu_grad_quantize_dual, swiglu_quantize_dual


def suits_swiglu_block(x: Tensor, down: Tensor) -> bool:
    return x.dtype in HALF_TYPES and is_certain(down.shape[-1] % STEP_ROWS == 0)


def swiglu_block(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    row_weights: Tensor,
    routes: Routes,
    recipe: TrainingRecipe,
    *,
    is_trained: bool,
) -> Tensor:
    """``routes`` are the first product's. The bits are the same whether or not it is trained."""
    operands = x, gate_up, down, row_weights
    if not is_trained:
        return _forward(operands, routes, recipe, trains_gate_up=False)[0]
    guard = guard_of(x, gate_up, guard_of(down, row_weights, None))
    return _SwigluBlock.apply(*operands, guard, routes, recipe)


def _forward(
    operands: Sequence[Tensor], routes: Routes, recipe: TrainingRecipe, *, trains_gate_up: bool
) -> tuple[Tensor, Tensor, Saved, Saved]:
    x, gate_up, down, row_weights = operands
    inputs = quantize_both_ways(x, recipe, routes, as_is=True, transposed=trains_gate_up)
    rows, first = forward_product(inputs, gate_up, None, routes, recipe, x.dtype)
    del inputs
    hidden = _quantize_hidden(rows, row_weights, recipe)
    y, second = forward_product((hidden, None), down, None, routes.reversed(), recipe, x.dtype)
    return y, rows, first, second


def _quantize_hidden(rows: Tensor, row_weights: Tensor, recipe: TrainingRecipe) -> Operand:
    gate, up = rows.chunk(2, dim=1)
    if recipe == "row":  # this operator's threads hold whole rows, and so read them once
        codes, scale = gated_quantize(gate, up)
        return Operand(codes, scale * row_weights[:, None].float(), None)
    form = form_of(recipe)
    dual = swiglu_quantize_dual(gate, up, row_weights=row_weights, transposed=False, **form)
    return operands_of(dual, recipe)[0]


class _SwigluBlock(torch.autograd.Function):
    apply: Callable[..., Tensor]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        row_weights: Tensor,
        guard: Tensor | None,
        routes: Routes,
        recipe: TrainingRecipe,
    ) -> Tensor:
        operands = x, gate_up, down, row_weights
        trains = ctx.needs_input_grad[1]
        y, rows, first, second = _forward(operands, routes, recipe, trains_gate_up=trains)
        ctx.save_for_backward(rows, row_weights, *routes.tensors(), *first, *second)
        ctx.recipe = recipe
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        rows, row_weights, offsets, tokens, places, *kept = ctx.saved_tensors
        first, second = Saved(*kept[: len(kept) // 2]), Saved(*kept[len(kept) // 2 :])
        routes, recipe = Routes(offsets, tokens, places, gathers=True), ctx.recipe
        needs_x, needs_gate_up, needs_down, needs_weights, has_guard = ctx.needs_input_grad[:5]

        # Each tensor goes as soon as it can, as the stacks' gradients take much memory.
        grad_fp8, grad_t = quantize_both_ways(
            grad, recipe, routes, as_is=True, transposed=needs_down
        )
        grad_hidden = input_gradient(grad_fp8, second, routes, recipe, grad.dtype)
        assert grad_hidden is not None
        del grad_fp8

        gate, up = rows.chunk(2, dim=1)
        *dual, grad_weights, hidden_t, hidden_scale = merged_swiglu_grad_quantize_dual(
            grad_hidden,
            gate,
            up,
            offsets=offsets,
            row_weights=row_weights,
            transposed=needs_gate_up,
            recomputes=needs_down,
            **form_of(recipe),
        )
        del grad_hidden
        second = Saved(second.weight, None, hidden_t, hidden_scale)
        grad_down = weight_gradient(grad_t, second, routes)
        grad_fp8, grad_t = operands_of(dual, recipe)
        del dual, second, hidden_t, hidden_scale
        grad_x = input_gradient(
            grad_fp8 if needs_x else None, first, routes.reversed(), recipe, grad.dtype
        )
        del grad_fp8
        return (
            grad_x,
            weight_gradient(grad_t if needs_gate_up else None, first, routes),
            grad_down,
            grad_weights.to(row_weights.dtype) if needs_weights else None,
            grad.new_empty(0) if has_guard else None,
            None,
            None,
        )
