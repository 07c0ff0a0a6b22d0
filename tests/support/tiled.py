"""Descriptions of tiled_mm calls, and the bounds that their results are held to."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch

import mirgemm
from support.cases import spell_case
from support.checks import assert_within
from support.data import BF16, F16, F32, arrange, normal
from support.poison import poisoned

# The ways to multiply, as fields of a case.
MODES = {
    "fp32": {"dtype": F32},
    "tf32": {"dtype": F32, "precision": "tf32"},
    "bf16": {"dtype": BF16},
    "f16": {"dtype": F16},
}
# How the matrices of a batch follow each other. With two leading sizes, no one stride steps through
# "interleaved" ones. b may also be "shared", which makes it 2-D.
SPACINGS = ("dense", "sliced", "interleaved", "expanded")

# With fewer outputs, a norm is a matter of luck.
_NORM_BOUND_OUTPUTS = 256
_FP32_FLOOR = 5e-7


def _powers_of_two(shape, limit, device):
    return torch.randint(-limit, limit + 1, shape, device=device).float().exp2()


def _constant(a, b):
    return tuple(torch.full_like(t, 0.5 + torch.rand(()).item()) for t in (a, b))


def _wide(a, b):
    """Magnitudes 2^60 apart along K, of which every term counts."""
    gain = _powers_of_two(a.shape[-1:], 30, a.device)
    return a * gain, b / gain


def _next_to_largest(a, b):
    """Values that would round up to infinity in any narrower type."""
    huge = a.sign() * torch.finfo(F32).max * (1 - torch.rand_like(a) * 2**-10)
    return huge, b / (8 * a.shape[-1])


# Each makes float32 operands of some kind from normally distributed ones.
DATA = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "constant": _constant,
    "wide": _wide,
    "scattered": lambda *pair: (t * _powers_of_two(t.shape, 30, t.device) for t in pair),
    "uneven rows": lambda *pair: (t * _powers_of_two((len(t), 1), 40, t.device) for t in pair),
    "huge a": _next_to_largest,
    "huge b": lambda a, b: _next_to_largest(b, a)[::-1],
}


def lay_out(tensor, layout, spacing="dense"):
    """As `arrange`, with one more layout: "columns", the transpose of "padded" matrices."""
    if layout == "columns":
        return lay_out(tensor.mT, "padded", spacing).mT
    if tensor.dim() == 2 or spacing == "dense":
        return arrange(tensor, layout)
    if spacing == "sliced":
        pairs = torch.stack([tensor, torch.full_like(tensor, torch.nan)], -3)
        return arrange(pairs, layout).select(-3, 0)
    if spacing == "interleaved":
        return arrange(tensor.transpose(0, -2), layout).transpose(0, -2)
    assert spacing == "expanded"
    return arrange(tensor.flatten(0, -3)[0], layout).expand(tensor.shape)


@dataclass(frozen=True)
class TiledCase:
    op: ClassVar = "tiled_mm"

    m: int
    n: int
    k: int
    batch: tuple = ()
    dtype: torch.dtype = F32
    precision: str = "fp32"
    out: torch.dtype = F32  # has the tightest bounds
    a_layout: str = "padded"  # is read in place at any K
    b_layout: str = "padded"
    a_spacing: str = "dense"
    b_spacing: str = "dense"
    data: str = "normal"

    __str__ = spell_case

    def arguments(self, device):
        """Fresh random arguments for tiled_mm, all by keyword."""
        b_batch = () if self.b_spacing == "shared" else self.batch
        shapes = (*self.batch, self.m, self.k), (*b_batch, self.n, self.k)
        a, b = DATA[self.data](*(normal(shape, F32, device) for shape in shapes))
        return {
            "a": lay_out(a.to(self.dtype), self.a_layout, self.a_spacing),
            "b": lay_out(b.to(self.dtype), self.b_layout, self.b_spacing),
            "precision": self.precision,
            "out_dtype": self.out,
        }


def multiply(*args, **kwargs):
    """`mirgemm.tiled_mm`, into a poisoned output."""
    with poisoned():
        return mirgemm.tiled_mm(*args, **kwargs)


class Expected:
    """The float64 product for a call, and how far each element and the whole may be from it."""

    def __init__(self, a, b, precision="fp32", out_dtype=None, *, plain_sums=False, device=None):
        """With `plain_sums`, float32 operands too get the allowance of a float32 loop over K.

        `device` is where the call ran, if the operands here are copies.
        """
        self.dtype = out_dtype or a.dtype
        self.exact = a.double() @ b.double().mT
        rounds_to_tf32 = (
            a.dtype == F32 and precision == "tf32" and (device or a.device.type) == "cuda"
        )
        share = 2**-19  # of the terms' magnitudes
        if a.dtype != F32 or rounds_to_tf32 or plain_sums:
            # Tensor cores may cut both operands off after 11 bits.
            share += a.shape[-1] * 2**-24 + (2 * 2**-10 if rounds_to_tf32 else 0)
            self.norm = share * self.exact.norm()
        else:
            assert torch.get_float32_matmul_precision() == "highest"
            torch_error = ((a @ b.mT).double() - self.exact).norm()
            self.norm = torch.maximum(2 * torch_error, _FP32_FLOOR * self.exact.norm())

        self.each = share * (a.double().abs() @ b.double().abs().mT)
        if self.dtype != F32:
            limits = torch.finfo(self.dtype)
            rounding = self.exact.abs().clamp(min=limits.smallest_normal) * (limits.eps / 2)
            self.each, self.norm = self.each + rounding, self.norm + rounding.norm()

    def check(self, c):
        assert (c.shape, c.dtype, c.device) == (self.exact.shape, self.dtype, self.exact.device)
        assert c.is_contiguous()
        norm = self.norm if c.numel() >= _NORM_BOUND_OUTPUTS else None
        assert_within(c, self.exact, self.each, norm)


def _with_expected(case, device, plain_sums):
    arguments = case.arguments(device)
    return arguments, Expected(**arguments, plain_sums=plain_sums)


_with_shared_expected = functools.lru_cache(maxsize=1024)(_with_expected)


def check_case(case, device, *, plain_sums=False):
    """Runs a case against its reference, which kernels share unless it is large."""
    is_small = math.prod(case.batch) * max(case.m * case.n, (case.m + case.n) * case.k) < 2**22
    make = _with_shared_expected if is_small else _with_expected
    arguments, expected = make(case, device, plain_sums)
    expected.check(multiply(**arguments))
