"""Descriptions of tensors, with any strides and offset, between guard bytes.

A guard reads as NaN or as a large number. A failure prints each tensor as
`dtype[shape]:[strides]+offset`.
"""

from dataclasses import dataclass

import torch

from support.data import E8M0, F32, bits, normal, short_name

_ALIGNMENT = 16
# A NaN in every dtype, or a large number: a stray NaN would leave an amax as it is.
_GUARDS = (0xFF, 0xFF, 0x7B)


@dataclass(frozen=True)
class Normal:
    spread: float

    def make(self, shape, dtype, device):
        return normal(shape, dtype, device, self.spread)


@dataclass(frozen=True)
class Scales:
    around: float

    def make(self, shape, dtype, device):
        values = torch.empty(shape, dtype=F32, device=device).uniform_(-2, 2).exp2() * self.around
        return (bits(values) >> 23).byte().view(E8M0) if dtype == E8M0 else values.to(dtype)


@dataclass(frozen=True)
class Integers:
    low: int
    high: int  # which is among them

    def make(self, shape, dtype, device):
        return torch.randint(self.low, self.high + 1, shape, dtype=dtype, device=device)


@dataclass(frozen=True)
class Exactly:
    values: tuple

    def make(self, shape, dtype, device):
        return torch.tensor(self.values, dtype=dtype, device=device)


@dataclass(frozen=True)
class Operand:
    values: Normal | Scales | Integers | Exactly
    shape: tuple
    dtype: torch.dtype
    strides: tuple
    offset: int  # elements
    guard: int

    def __repr__(self):
        return f"{short_name(self.dtype)}{list(self.shape)}:{list(self.strides)}+{self.offset}"

    @property
    def span(self):
        """Elements from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def make(self, device, guard_bytes):
        """Every byte of its storage that is not an element is the guard."""
        size = self.dtype.itemsize
        length = (self.offset + self.span) * size + 2 * guard_bytes
        storage = torch.full((length,), self.guard, dtype=torch.uint8, device=device)
        start = guard_bytes // size + self.offset
        tensor = storage.view(self.dtype).as_strided(self.shape, self.strides, start)
        if device != "meta":
            distinct = tensor[tuple(slice(None if stride else 1) for stride in self.strides)]
            bits(distinct).copy_(bits(self.values.make(distinct.shape, self.dtype, device)))
        return tensor


def draw_operand(rng, values, shape, dtype):
    """Most have dense rows or columns, since the fastest kernels take nothing else."""
    inner_first = list(reversed(range(len(shape))))
    match rng.choices(("rows", "columns", "any"), (12, 3, 1))[0]:
        case "columns":
            inner_first[:2] = inner_first[1::-1]
        case "any":
            rng.shuffle(inner_first)
    spacing = rng.choices(("dense", "aligned", "uneven"), (4, 5, 1))[0]
    unit = _ALIGNMENT // dtype.itemsize
    strides, stride = [0] * len(shape), rng.choices((1, 2, 3), (30, 1, 1))[0]
    for dim in inner_first:
        strides[dim], stride = stride, stride * max(shape[dim], 1)
        if spacing == "aligned":
            stride += -stride % unit + unit * rng.choice((0, 0, 1, 3))
        elif spacing == "uneven":
            stride += rng.randrange(unit)
    # Along K, equal terms would make rounding errors add up, which the bounds do not allow for.
    if len(shape) > 1 and rng.random() < 0.04:
        strides[rng.randrange(len(shape) - 1)] = 0
    offset = rng.choices((0, unit * rng.randint(1, 7), rng.randint(1, unit)), (5, 3, 2))[0]
    return Operand(values, tuple(shape), dtype, tuple(strides), offset, rng.choice(_GUARDS))
