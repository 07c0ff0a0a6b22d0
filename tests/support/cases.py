"""Descriptions of fp8_mm calls, from which arguments and references are made on any device."""

import functools
from dataclasses import dataclass, fields
from typing import ClassVar

import torch

import mirgemm
from support import reference
from support.checks import assert_accurate
from support.data import BF16, E4M3, F32, FP8S, arrange, block_of, normal, scales, short_name
from support.poison import poisoned

ROWS = {"x_scale": "row", "w_scale": "row"}
BLOCKS = {"x_scale": (1, 128), "w_scale": (128, 128)}

_FP8_SPREAD = 32  # of scaled FP8 values: wide, yet far from e4m3's limit
_W_SPREAD = 1 / 16  # keeps a sum of 65536 positive terms inside float16's range


def spell_case(case):
    """The fields that differ from their defaults."""
    values = ((field, getattr(case, field.name)) for field in fields(case))
    return " ".join(
        f"{field.name}={short_name(value)}" for field, value in values if value != field.default
    )


@dataclass(frozen=True)
class Case:
    """One call. A scale is None, "tensor", "row" or a block, and a float x ignores its own."""

    op: ClassVar = "fp8_mm"

    m: int
    n: int
    k: int
    batch: tuple = ()
    x: torch.dtype = E4M3
    w: torch.dtype = E4M3
    x_scale: object = "row"
    w_scale: object = "row"
    scale_dtype: torch.dtype = F32
    divides: bool = False
    bias: torch.dtype | None = None
    out: torch.dtype = F32  # has the tightest bounds
    x_layout: str = "contiguous"
    w_layout: str = "padded"  # suits every kernel at any K
    scale_layout: str = "contiguous"
    bias_layout: str = "contiguous"
    x_gain: float = 1.0
    w_gain: float = 1.0
    positive: bool = False
    accum: str = "precise"

    __str__ = spell_case

    @property
    def w_shape(self):
        return self.n, self.k

    def arguments(self, device):
        """Fresh random arguments for fp8_mm, all by keyword."""
        x_form = self.x_scale if self.x in FP8S else None
        divides = self.divides and self.w_scale is not None
        x_shape = (*self.batch, self.m, self.k)
        x, x_scale = self._operand(x_shape, self.x, x_form, self.x_gain, device)
        w, w_scale = self._operand(
            self.w_shape, self.w, self.w_scale, self.w_gain * _W_SPREAD, device, divides
        )
        bias = normal(self.w_shape[:-1], self.bias, device) if self.bias else None
        return {
            "x": arrange(x, self.x_layout),
            "w": arrange(w, self.w_layout),
            "x_scale": arrange(x_scale, self.scale_layout),
            "w_scale": arrange(w_scale, self.scale_layout),
            "bias": arrange(bias, self.bias_layout),
            "x_block": block_of(x_form),
            "w_block": block_of(self.w_scale),
            "w_scale_divides": divides,
            "out_dtype": self.out,
            "accum": self.accum,
        }

    def _operand(self, shape, dtype, form, spread, device, divides=False):
        values = normal(shape, F32, device, spread if form is None else _FP8_SPREAD)
        around = _FP8_SPREAD / spread if divides else spread / _FP8_SPREAD
        values = values.abs() if self.positive else values
        return values.to(dtype), scales(shape, form, device, self.scale_dtype, around)


def multiply(*args, **kwargs):
    """`mirgemm.fp8_mm`, or with `offsets=` `mirgemm.fp8_grouped_mm`, into a poisoned output."""
    with poisoned():
        return (mirgemm.fp8_grouped_mm if "offsets" in kwargs else mirgemm.fp8_mm)(*args, **kwargs)


def _with_reference(case, device):
    arguments = case.arguments(device)
    return arguments, getattr(reference, case.op)(**arguments)


_with_shared_reference = functools.lru_cache(maxsize=1024)(_with_reference)


def check_case(case, device):
    """Runs a case against its reference, which kernels share unless it is large."""
    make = _with_shared_reference if case.m * case.n < 2**20 else _with_reference
    arguments, product = make(case, device)
    y = multiply(**arguments)
    assert (y.dtype, y.device) == (case.out, product.exact.device)
    # "fast" promises no accuracy, but over a short K it stays inside the loosest bounds.
    bounds_of = BF16 if case.accum == "fast" else None
    assert_accurate(y, product, positive=case.positive, bounds_of=bounds_of)
