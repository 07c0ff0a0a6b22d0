"""Formulas for ``FlopCounterMode``. As for PyTorch's own operators, only products count.

The gradient of each operand counts as much as its product, and ``fp8_grouped_mm`` counts all T
rows.
"""

import math
from collections.abc import Sequence

from torch.utils.flop_counter import register_flop_formula

from mirgemm._library import ops


def _product_flops(rows: Sequence[int], w: Sequence[int], *args: object, **kwargs: object) -> int:
    return 2 * math.prod(rows[:-1]) * math.prod(w[-2:])


def _multi_flops(
    rows: Sequence[int], w: Sequence[Sequence[int]], *args: object, **kwargs: object
) -> int:
    return sum(_product_flops(rows, weight) for weight in w)


def _fused_flops(
    rows: Sequence[int],
    w: Sequence[int],
    x_scale: object = None,
    w_scale: object = None,
    bias: object = None,
    up: object = None,
    *args: object,
    **kwargs: object,
) -> int:
    return _product_flops(rows, w) * (1 if up is None else 2)


def _experts_flops(
    x: Sequence[int],
    ids: Sequence[int],
    weights: Sequence[int],
    gate_up: Sequence[int],
    down: Sequence[int],
    *args: object,
    **kwargs: object,
) -> int:
    return 2 * math.prod(ids) * (math.prod(gate_up[1:]) + math.prod(down[1:]))


def _wgrad_flops(grad_t: Sequence[int], x_t: Sequence[int], *args: object, **kwargs: object) -> int:
    return 2 * math.prod(grad_t) * x_t[0]


def register() -> None:
    # A formula sees only shapes, so rows past the last offset count too.
    grouped = ops.fp8_grouped_mm, ops._fp8_grouped_mm_grad_x
    register_flop_formula([ops.fp8_mm, ops._fp8_mm_grad_x, *grouped, ops.tiled_mm])(_product_flops)
    register_flop_formula(ops.fp8_experts)(_experts_flops)
    register_flop_formula(ops.fp8_wgrad)(_wgrad_flops)
    register_flop_formula(ops.fp8_multi_mm)(_multi_flops)
    register_flop_formula([ops.fp8_fused_mm, ops.fp8_fused_mm_quantize])(_fused_flops)
