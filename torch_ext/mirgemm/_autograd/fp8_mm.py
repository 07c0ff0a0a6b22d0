"""The derivatives of fp8_mm and fp8_grouped_mm, which treat ``act_quant`` as the identity.

The products by Wᵀ and by W are each other's derivative, so these serve every order.
"""

from typing import Any

import torch
from torch import Tensor

from mirgemm._autograd.grad_x import grad_x
from mirgemm._autograd.grouped_grad_x import grouped_grad_x
from mirgemm._autograd.kernel import Call, Derivative, TensorType
from mirgemm._autograd.routing import repeat_by_expert, sum_by_expert
from mirgemm._ops import fp8_grouped_mm, fp8_mm

_WEIGHT = ("w", "offsets", "w_scale", "w_block", "w_scale_divides")
_ROUTING = ("offsets",)


def _weight_of(call: Call) -> dict[str, Any]:
    return {name: call[name] for name in _WEIGHT if name in call}


def _times_w(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    multiply = grouped_grad_x if "offsets" in call else grad_x
    return multiply(rows, **_weight_of(call), dtype=result.dtype)


def _times_w_transposed(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    multiply = fp8_grouped_mm if "offsets" in call else fp8_mm
    return multiply(rows, **_weight_of(call), out_dtype=result.dtype)


def _sum_rows(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    # An empty list of dimensions would mean all of them, so a 1-D gradient gets one to sum over.
    return rows[None].sum(list(range(rows.dim())), dtype=torch.float32).to(result.dtype)


def _repeat_row(call: Call, row: Tensor, result: TensorType) -> Tensor:
    # A view would let a change to the result in place reach the tangent of the bias.
    return row.expand(result.shape).to(result.dtype, copy=True)


def _sum_each_experts_rows(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    return sum_by_expert(rows, call["offsets"], result.dtype)


def _repeat_each_experts_row(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    return repeat_by_expert(rows.to(result.dtype), call["offsets"], result.shape[0])


OF_PRODUCT = {
    "x": Derivative(backward=_times_w, forward=_times_w_transposed, reads=_WEIGHT),
    "bias": Derivative(backward=_sum_rows, forward=_repeat_row),
}
OF_GROUPED_PRODUCT = OF_PRODUCT | {
    "bias": Derivative(
        backward=_sum_each_experts_rows, forward=_repeat_each_experts_row, reads=_ROUTING
    )
}
OF_SUM_BY_EXPERT = {
    "rows": Derivative(
        backward=_repeat_each_experts_row, forward=_sum_each_experts_rows, reads=_ROUTING
    )
}
OF_GRAD_X = {"grad": Derivative(backward=_times_w_transposed, forward=_times_w, reads=_WEIGHT)}
