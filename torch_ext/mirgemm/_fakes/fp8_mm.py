"""The fake kernel of fp8_mm."""

from typing import get_args

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, ScaleNames, fail, require
from mirgemm._ops import Accum, ActQuant

_X_NAMES = ScaleNames("x", "x_scale", "x_block")
_W_NAMES = ScaleNames("w", "w_scale", "w_block")


def fake_fp8_mm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_block: list[int] | None = None,
    w_block: list[int] | None = None,
    w_scale_divides: bool = False,
    act_quant: str = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: str = "precise",
) -> Tensor:
    checks.check_given("x", x)
    checks.check_given("w", w)
    for name, tensor in ("w", w), ("x_scale", x_scale), ("w_scale", w_scale), ("bias", bias):
        checks.check_same_device(name, tensor, "x", x)
    _check_operands(x, w, bias, out_dtype)
    _check_mode(x, w, act_quant, accum)
    _check_act_options(act_quant, act_pow2, act_amax_limit)
    checks.check_scale(_W_NAMES, w, w_scale, w_block)
    if w_scale_divides and w_scale is None:
        fail("w_scale_divides=True needs w_scale, got None")
    if x.dtype in FP8_TYPES:
        _check_fp8_x_scale(x, x_scale, x_block)
    else:
        _check_float_x_block(x, x_block, act_quant)
        _check_float_x_scale(x, x_scale, act_quant)

    default_dtype = torch.bfloat16 if x.dtype in FP8_TYPES else x.dtype
    return x.new_empty([*x.shape[:-1], w.shape[0]], dtype=out_dtype or default_dtype)


def _check_operands(
    x: Tensor, w: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    checks.check_dtype("x", x.dtype, FP8_TYPES + FLOAT_TYPES)
    checks.check_dtype("w", w.dtype, FP8_TYPES)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, FLOAT_TYPES)

    if w.dim() != 2:
        fail(f"w must be 2-D, [N, K], got shape {list(w.shape)}")
    checks.check_rows_and_columns("x", x)
    checks.check_rows_and_columns("w", w)
    n, k = w.shape
    require(
        x.shape[-1] == k,
        lambda: f"x must have shape [..., {k}] for w of shape {[n, k]}, got {list(x.shape)}",
    )

    if bias is not None:
        checks.check_dtype("bias", bias.dtype, FLOAT_TYPES)
        require(
            bias.dim() == 1 and bias.shape[0] == n,
            lambda: f"bias must have shape [{n}], got {list(bias.shape)}",
        )


def _check_mode(x: Tensor, w: Tensor, act_quant: str, accum: str) -> None:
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
            f'act_quant must be "none" for a float8_e5m2 w, got "{act_quant}", an e4m3 recipe; '
            'use weight-only (act_quant="none"), or call quantize on x first'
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


def _check_float_x_scale(x: Tensor, x_scale: Tensor | None, act_quant: str) -> None:
    if act_quant != "static":
        if x_scale is not None:
            fail(
                f'x_scale must be None for a float x with act_quant="{act_quant}", '
                f"got shape {list(x_scale.shape)}"
            )
        return
    if x_scale is None:
        fail('act_quant="static" needs x_scale, got None')
    require(
        x_scale.numel() == 1,
        lambda: (
            'x_scale must have one element with act_quant="static", '
            f"got shape {list(x_scale.shape)}"
        ),
    )
    checks.check_scale(_X_NAMES, x, x_scale, None)
