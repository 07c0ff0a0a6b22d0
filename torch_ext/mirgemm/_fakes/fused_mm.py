"""The fake kernels of fp8_multi_mm, fp8_fused_mm and fp8_fused_mm_quantize."""

from collections.abc import Sequence
from typing import Any, get_args

from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import fail, require
from mirgemm._fakes.fp8_mm import WeightNames, fake_fp8_mm
from mirgemm._fakes.fp8_result import fake_fp8_result
from mirgemm._fused_ops import Activation

_UP_NAMES = WeightNames("up", "up_scale", "up_bias")


def fake_fp8_multi_mm(
    x: Tensor,
    w: Sequence[Tensor],
    x_scale: Tensor | None,
    w_scale: Sequence[Tensor | None],
    bias: Sequence[Tensor | None],
    **options: Any,
) -> list[Tensor]:
    if not w:
        fail("w must hold at least one weight, got none")
    scales, biases = _filled_up("w_scale", w_scale, len(w)), _filled_up("bias", bias, len(w))
    results = []
    for i, weight in enumerate(w):
        names = WeightNames(f"w[{i}]", f"w_scale[{i}]", f"bias[{i}]")
        results.append(
            fake_fp8_mm(x, weight, x_scale, scales[i], biases[i], names=names, **options)
        )
    return results


def _filled_up(name: str, tensors: Sequence[Tensor | None], count: int) -> Sequence[Tensor | None]:
    if tensors and len(tensors) != count:
        fail(f"{name} must be empty or have the length of w, {count}, got {len(tensors)}")
    return tensors or [None] * count


def fake_fp8_fused_mm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    up: Tensor | None = None,
    up_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    merged: bool = False,
    **options: Any,
) -> Tensor:
    y = fake_fp8_mm(x, w, x_scale, w_scale, bias, **options)
    if up is not None:
        if merged:
            fail(f"up must be None with merged=True, got shape {list(up.shape)}")
        require(
            checks.same_shape(up.shape, w.shape),
            lambda: f"up must have the shape of w, {list(w.shape)}, got {list(up.shape)}",
        )
        fake_fp8_mm(x, up, x_scale, up_scale, up_bias, names=_UP_NAMES, **options)
    elif up_scale is not None or up_bias is not None:
        fail(f"{'up_bias' if up_scale is None else 'up_scale'} needs up, got None")
    if merged:
        require(
            w.shape[0] % 2 == 0,
            lambda: (
                f"w must have an even number of rows with merged=True, got shape {list(w.shape)}"
            ),
        )
        y = y.new_empty([*y.shape[:-1], w.shape[0] // 2])
    checks.check_elementwise("residual", residual, y.shape, "x", x)
    checks.check_choice("activation", activation, get_args(Activation))
    return y


def fake_fp8_fused_mm_quantize(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    up: Tensor | None = None,
    up_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    out_block: list[int] | None = None,
    out_pow2: bool = False,
    out_amax_limit: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    y = fake_fp8_fused_mm(x, w, x_scale, w_scale, bias, up, up_scale, up_bias, residual, **options)
    return fake_fp8_result("x", y, out_scale, out_block, out_pow2, out_amax_limit, prefix="out_")
