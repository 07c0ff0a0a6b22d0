"""The fake kernel of fp8_experts."""

import math
from typing import Any, get_args

from torch import Tensor

from mirgemm._experts_op import GateLayout
from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, INTEGER_TYPES, fail, require
from mirgemm._fakes.fp8_mm import Weight, WeightNames, check_companions
from mirgemm._fused_ops import Activation


def _names_of(stack: str) -> WeightNames:
    parts = "", "_scale", "_bias", "_block", "_input_scale"
    return WeightNames(*(stack + part for part in parts))


def fake_fp8_experts(
    x: Tensor,
    top_k_ids: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    gate_up_block: list[int] | None = None,
    down_block: list[int] | None = None,
    activation: str = "silu",
    gate: str = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    weights_on_input: bool = False,
    **options: Any,
) -> Tensor:
    first = Weight(_names_of("gate_up"), gate_up, gate_up_input_scale, gate_up_scale, gate_up_bias)
    second = Weight(_names_of("down"), down, down_input_scale, down_scale, down_bias)
    _check_routing(x, top_k_ids, top_k_weights, expert_map)
    checks.check_choice("gate", gate, get_args(GateLayout))
    for stack in first, second:
        checks.check_given(stack.names.w, stack.w)
        stack.check_devices(x)
        checks.check_dtype(stack.names.w, stack.w.dtype, FP8_TYPES)
        checks.check_stack_shape(stack.names.w, stack.w)
    _check_sizes(x, gate_up, down, gate)
    check_companions(x, first, w_block=gate_up_block, **options)
    check_companions(x, second, w_block=down_block, **options)
    checks.check_choice("activation", activation, get_args(Activation))
    _check_clamp(gate, limit, alpha, up_offset)
    return x.new_empty(x.shape)


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
    for name, tensor in ("x", x), ("top_k_ids", ids), ("top_k_weights", weights):
        checks.check_given(name, tensor)
    checks.check_dtype("x", x.dtype, FLOAT_TYPES)
    if x.dim() != 2:
        fail(f"x must be 2-D, [T, H], got shape {list(x.shape)}")
    checks.check_rows_and_columns("x", x)

    checks.check_same_device("top_k_ids", ids, "x", x)
    checks.check_dtype("top_k_ids", ids.dtype, INTEGER_TYPES)
    require(
        ids.dim() == 2 and ids.shape[0] == x.shape[0],
        lambda: f"top_k_ids must have shape [{x.shape[0]}, top_k], got {list(ids.shape)}",
    )
    if checks.exceeds_size_limit(ids.numel()):
        fail(f"top_k_ids must have fewer than 2^31 elements, got shape {list(ids.shape)}")
    checks.check_elementwise("top_k_weights", weights, ids.shape, "x", x)

    if expert_map is not None:
        checks.check_same_device("expert_map", expert_map, "x", x)
        checks.check_dtype("expert_map", expert_map.dtype, INTEGER_TYPES)
        if expert_map.dim() != 1:
            fail(f"expert_map must be 1-D, got shape {list(expert_map.shape)}")


def _check_sizes(x: Tensor, gate_up: Tensor, down: Tensor, gate: str) -> None:
    (experts, rows, width), hidden = down.shape, x.shape[1]
    require(
        (rows == hidden) & (width != 0),
        lambda: (
            f"down must have shape [E, {hidden}, I] for x of shape {list(x.shape)}, "
            f"with I above 0, got {list(down.shape)}"
        ),
    )
    expected = [experts, width if gate == "none" else 2 * width, hidden]
    require(
        checks.same_shape(gate_up.shape, expected),
        lambda: (
            f"gate_up must have shape {expected} for down of shape {list(down.shape)} "
            f'and gate="{gate}", got {list(gate_up.shape)}'
        ),
    )


def _check_clamp(gate: str, limit: float | None, alpha: float, up_offset: float) -> None:
    checks.check_amax_limit("limit", limit)
    if not 0 < alpha < math.inf:
        fail(f"alpha must be finite and above 0, got {alpha:g}")
    if gate == "none" and (limit, alpha, up_offset) != (None, 1, 0):
        fail('limit, alpha and up_offset need a gate, got gate="none"')


def fake_combine(rows: Tensor, places: Tensor) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])
