"""The fake kernel of tiled_mm."""

import math
from typing import get_args

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, fail, require
from mirgemm._ops import Precision


def fake_tiled_mm(
    a: Tensor, b: Tensor, *, precision: str = "fp32", out_dtype: torch.dtype | None = None
) -> Tensor:
    checks.check_given("a", a)
    checks.check_given("b", b)
    checks.check_same_device("b", b, "a", a)
    checks.check_dtype("a", a.dtype, FLOAT_TYPES)
    if b.dtype != a.dtype:
        fail(f"b must have the dtype of a, {a.dtype}, got {b.dtype}")
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, FLOAT_TYPES)
    _check_shapes(list(a.shape), list(b.shape))
    checks.check_choice("precision", precision, get_args(Precision))
    return a.new_empty([*a.shape[:-1], b.shape[-2]], dtype=out_dtype or a.dtype)


def _check_matrices(name: str, shape: list[int]) -> None:
    if len(shape) < 2:
        fail(f"{name} must have at least 2 dimensions, got shape {shape}")
    if checks.exceeds_size_limit(math.prod(shape[:-2]), *shape[-2:]):
        fail(f"{name} must have fewer than 2^31 matrices, rows and columns, got shape {shape}")


def _check_shapes(a: list[int], b: list[int]) -> None:
    _check_matrices("a", a)
    _check_matrices("b", b)
    require(
        b[-1] == a[-1],
        lambda: (
            f"b must have shape [..., N, {a[-1]}] for a of shape {a}, got {b}; for a @ b, pass b.mT"
        ),
    )
    if len(b) > 2:
        require(
            checks.same_shape(a[:-2], b[:-2]),
            lambda: f"b must be 2-D or have the leading sizes of a, {a[:-2]}, got shape {b}",
        )
