"""The fake kernels of fp8_mm and fp8_grouped_mm."""

from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, SCALE_TYPES, ScaleNames, fail, require
from mirgemm._ops import Accum, ActQuant


class WeightNames(NamedTuple):
    """What messages call a weight and its companions, as some operators take several."""

    w: str
    w_scale: str
    bias: str
    w_block: str = "w_block"
    x_scale: str = "x_scale"


class Weight(NamedTuple):
    """A weight, and the tensors that go with it."""

    names: WeightNames
    w: Tensor
    x_scale: Tensor | None
    w_scale: Tensor | None
    bias: Tensor | None

    def check_devices(self, x: Tensor, offsets: Tensor | None = None) -> None:
        others = {
            self.names.w: self.w,
            "offsets": offsets,
            self.names.x_scale: self.x_scale,
            self.names.w_scale: self.w_scale,
            self.names.bias: self.bias,
        }
        for name, tensor in others.items():
            checks.check_same_device(name, tensor, "x", x)


_X_NAMES = ScaleNames("x", "x_scale", "x_block")
_W_NAMES = WeightNames("w", "w_scale", "bias")


def fake_fp8_mm(
    x: Tensor, w: Tensor, *args: Any, names: WeightNames = _W_NAMES, **kwargs: Any
) -> Tensor:
    checks.check_given("x", x)
    checks.check_given(names.w, w)
    return _fake_product(names, x, w, None, *args, **kwargs)


def fake_fp8_grouped_mm(x: Tensor, w: Tensor, offsets: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    for name, tensor in ("x", x), ("w", w), ("offsets", offsets):
        checks.check_given(name, tensor)
    return _fake_product(_W_NAMES, x, w, offsets, *args, **kwargs)


def _fake_product(
    names: WeightNames,
    x: Tensor,
    w: Tensor,
    offsets: Tensor | None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    weight = Weight(names, w, x_scale, w_scale, bias)
    weight.check_devices(x, offsets)
    _check_operands(names, x, w, offsets, out_dtype)
    check_companions(x, weight, **options)
    default_dtype = torch.bfloat16 if x.dtype in FP8_TYPES else x.dtype
    return x.new_empty([*x.shape[:-1], w.shape[-2]], dtype=out_dtype or default_dtype)


def check_companions(
    x: Tensor,
    weight: Weight,
    *,
    x_block: list[int] | None = None,
    w_block: list[int] | None = None,
    w_scale_divides: bool = False,
    act_quant: str = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    accum: str = "precise",
) -> None:
    """All that follows the types and shapes of x and w."""
    names, w, x_scale, w_scale, bias = weight
    if bias is not None:
        w_rows = list(w.shape[:-1])
        checks.check_dtype(names.bias, bias.dtype, FLOAT_TYPES)
        require(
            checks.same_shape(bias.shape, w_rows),
            lambda: f"{names.bias} must have shape {w_rows}, got {list(bias.shape)}",
        )
    _check_mode(x, names.w, w, act_quant, accum)
    _check_act_options(act_quant, act_pow2, act_amax_limit)
    scale_names = ScaleNames(names.w, names.w_scale, names.w_block)
    checks.check_scale(scale_names, w, w_scale, w_block, of_experts=w.dim() == 3)
    if w_scale_divides and w_scale is None:
        fail(f"w_scale_divides=True needs {names.w_scale}, got None")
    if x.dtype in FP8_TYPES:
        _check_fp8_x_scale(x, x_scale, x_block)
    else:
        _check_float_x_block(x, x_block, act_quant)
        _check_float_x_scale(weight, act_quant)


def _check_operands(
    names: WeightNames,
    x: Tensor,
    w: Tensor,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    checks.check_dtype("x", x.dtype, FP8_TYPES + FLOAT_TYPES)
    checks.check_dtype(names.w, w.dtype, FP8_TYPES)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, FLOAT_TYPES)

    if offsets is None:
        _check_dense_shapes(x, names.w, w)
    else:
        _check_grouped_shapes(x, w, offsets)
    k = w.shape[-1]
    require(
        x.shape[-1] == k,
        lambda: (
            f"x must have shape [{'...' if offsets is None else 'T'}, {k}] "
            f"for {names.w} of shape {list(w.shape)}, got {list(x.shape)}"
        ),
    )


def _check_dense_shapes(x: Tensor, w_name: str, w: Tensor) -> None:
    if w.dim() != 2:
        fail(f"{w_name} must be 2-D, [N, K], got shape {list(w.shape)}")
    checks.check_rows_and_columns("x", x)
    checks.check_rows_and_columns(w_name, w)


def _check_grouped_shapes(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    if x.dim() != 2:
        fail(f"x must be 2-D, [T, K], got shape {list(x.shape)}")
    checks.check_rows_and_columns("x", x)
    checks.check_stack_shape("w", w)
    checks.check_dtype("offsets", offsets.dtype, checks.INTEGER_TYPES)
    require(
        checks.same_shape(offsets.shape, w.shape[:1]),
        lambda: (
            f"offsets must have shape [{w.shape[0]}], an end row for each expert of w, "
            f"got {list(offsets.shape)}"
        ),
    )


def _check_mode(x: Tensor, w_name: str, w: Tensor, act_quant: str, accum: str) -> None:
    checks.check_choice("act_quant", act_quant, get_args(ActQuant))
    checks.check_choice("accum", accum, get_args(Accum))
    if accum == "invariant" and act_quant == "tensor":
        fail(
            'accum must not be "invariant" with act_quant="tensor", whose scale depends on every '
            "row of x"
        )
    if act_quant != "none" and x.dtype in FP8_TYPES:
        fail(f'act_quant must be "none" for an FP8 x, got "{act_quant}"')
    if act_quant != "none" and w.dtype == torch.float8_e5m2:
        fail(
            f'act_quant must be "none" for a float8_e5m2 {w_name}, got "{act_quant}", '
            'an e4m3 recipe; use weight-only (act_quant="none"), or call quantize on x first'
        )


def _check_act_options(act_quant: str, pow2: bool, amax_limit: float | None) -> None:
    if act_quant in ("none", "static"):
        if pow2:
            fail(f'act_pow2 must be False with act_quant="{act_quant}", got True')
        if amax_limit is not None:
            fail(f'act_amax_limit must be None with act_quant="{act_quant}", got {amax_limit:g}')
    checks.check_amax_limit("act_amax_limit", amax_limit)


def _check_fp8_x_scale(x: Tensor, x_scale: Tensor | None, x_block: list[int] | None) -> None:
    checks.check_block("x_block", x_block, "x", x)
    if x_block is not None and x_block[0] != 1 and x.dim() != 2:
        fail(
            f"x_block must be 1 row high unless x is 2-D, got {x_block} "
            f"for x of shape {list(x.shape)}"
        )
    checks.check_scale(_X_NAMES, x, x_scale, x_block)


def _check_float_x_block(x: Tensor, x_block: list[int] | None, act_quant: str) -> None:
    if x_block is None:
        return
    if act_quant != "group":
        fail(f'x_block must be None for a float x with act_quant="{act_quant}", got {x_block}')
    checks.check_block("x_block", x_block, "x", x)
    if x_block[0] != 1:
        fail(f'x_block must be 1 row high with act_quant="group", got {x_block}')


def _check_float_x_scale(weight: Weight, act_quant: str) -> None:
    if act_quant == "static":
        _check_static_scale(weight.names.x_scale, weight.x_scale, weight.w)
    elif weight.x_scale is not None:
        fail(
            f'{weight.names.x_scale} must be None for a float x with act_quant="{act_quant}", '
            f"got shape {list(weight.x_scale.shape)}"
        )


def _check_static_scale(name: str, x_scale: Tensor | None, w: Tensor) -> None:
    if x_scale is None:
        fail(f'act_quant="static" needs {name}, got None')
    fits, other_form = x_scale.numel() == 1, ""
    if w.dim() == 3:
        fits |= checks.same_shape(x_scale.shape, w.shape[:1])
        other_form = f", or one for each expert (shape [{w.shape[0]}]),"
    require(
        fits,
        lambda: (
            f'{name} must have one element{other_form} with act_quant="static", '
            f"got shape {list(x_scale.shape)}"
        ),
    )
    checks.check_dtype(name, x_scale.dtype, SCALE_TYPES)
