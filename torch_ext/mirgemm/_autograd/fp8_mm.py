"""The derivatives of fp8_mm, which treat ``act_quant`` as the identity.

The products by Wᵀ and by W are each other's derivative, so these serve every order.
"""

import torch
from torch import Tensor

from mirgemm._autograd.grad_x import grad_x
from mirgemm._autograd.kernel import Call, Derivative, TensorType
from mirgemm._ops import fp8_mm

_WEIGHT = ("w", "w_scale")


def _times_w(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    weight = (call[name] for name in ("w", "w_scale", "w_block", "w_scale_divides"))
    return grad_x(rows, *weight, result.dtype)


def _times_w_transposed(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    return fp8_mm(
        rows,
        call["w"],
        w_scale=call["w_scale"],
        w_block=call["w_block"],
        w_scale_divides=call["w_scale_divides"],
        out_dtype=result.dtype,
    )


def _sum_rows(call: Call, rows: Tensor, result: TensorType) -> Tensor:
    # An empty list of dimensions would mean all of them, so a 1-D gradient gets one to sum over.
    return rows[None].sum(list(range(rows.dim())), dtype=torch.float32).to(result.dtype)


def _repeat_row(call: Call, row: Tensor, result: TensorType) -> Tensor:
    # A view would let a change to the result in place reach the tangent of the bias.
    return row.expand(result.shape).to(result.dtype, copy=True)


OF_PRODUCT = {
    "x": Derivative(backward=_times_w, forward=_times_w_transposed, reads=_WEIGHT),
    "bias": Derivative(backward=_sum_rows, forward=_repeat_row),
}
OF_GRAD_X = {"grad": Derivative(backward=_times_w_transposed, forward=_times_w, reads=_WEIGHT)}
