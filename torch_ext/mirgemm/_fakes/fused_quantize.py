"""The fake kernels of norm_quantize and gated_quantize."""

from typing import get_args

from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, fail, require
from mirgemm._fakes.fp8_result import fake_fp8_result
from mirgemm._fused_ops import DEFAULT_EPS, Activation, Norm


def fake_norm_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    norm: str = "rms",
    eps: float = DEFAULT_EPS,
    weight_offset: float = 0.0,
    block: list[int] | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_input("x", x)
    _check_affine("weight", weight, x)
    _check_affine("bias", bias, x)
    checks.check_elementwise("residual", residual, x.shape, "x", x)
    if not eps >= 0:
        fail(f"eps must be at least 0, got {eps:g}")
    if weight_offset != 0 and weight is None:
        fail(f"weight_offset must be 0 without weight, got {weight_offset:g}")
    checks.check_choice("norm", norm, get_args(Norm))
    q, scales = fake_fp8_result("x", x, scale, block, pow2, amax_limit)
    return q, scales, x.new_empty([0] if residual is None else x.shape)


def fake_gated_quantize(
    gate: Tensor,
    up: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    activation: str = "silu",
    block: list[int] | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    _check_input("gate", gate)
    checks.check_elementwise("up", up, gate.shape, "gate", gate)
    checks.check_choice("activation", activation, get_args(Activation))
    return fake_fp8_result("gate", gate, scale, block, pow2, amax_limit)


def _check_input(name: str, x: Tensor) -> None:
    checks.check_given(name, x)
    checks.check_dtype(name, x.dtype, FLOAT_TYPES)
    checks.check_rows_and_columns(name, x)


def _check_affine(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is None:
        return
    checks.check_same_device(name, tensor, "x", x)
    checks.check_dtype(name, tensor.dtype, FLOAT_TYPES)
    shapes = [[x.shape[-1]]]
    if x.dim() == 3:
        shapes.append([x.shape[0], 1, x.shape[-1]])
    require(
        checks.same_shape(tensor.shape, shapes[0 if tensor.dim() == 1 else -1]),
        lambda: (
            f"{name} must have shape {' or '.join(map(str, shapes))} "
            f"for x of shape {list(x.shape)}, got {list(tensor.shape)}"
        ),
    )
