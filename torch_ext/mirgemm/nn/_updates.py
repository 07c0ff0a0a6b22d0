"""Writes values that were computed from an FP8 weight back into it, as merging an adapter does.

FP8 values lie 6 to 12% apart, and an adapter moves most weights by far less. Rounding to nearest
would put them back where they were, and the adapter would be lost. So a small update is rounded
stochastically: each weight takes a whole step, with the probability that keeps its mean right.
"""

import torch
from torch import Tensor

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._ops import Block, dequantize, quantize
from mirgemm.nn._requantize import requantize
from mirgemm.nn._scheme import Scheme

# An update is small below this part of the weights that it changes.
_SMALL = 1 / 8
# Rounding to nearest has half the variance, so it is used while it misses an update by less.
_TOLERANCE = 0.02
# A scale stays while values exceed its range by less than this factor, which is about a step.
_HEADROOM = 1 + 1 / 16


@torch.no_grad()
def rewrite(weight: Tensor, scale: Tensor | None, scheme: Scheme, values: Tensor) -> None:
    """As ``requantize``, but keeps small updates, and a scale that holds the values exactly.

    So values that were read from a weight, to be broadcast or restored, give back its very bits.
    """
    if weight.is_meta:
        return
    block, values = scheme.w_block, values if values.dtype in FLOAT_TYPES else values.float()
    if scale is not None:
        codes, _ = quantize(values, block, scale, dtype=weight.dtype)
        # They may have been read in another dtype, and cast.
        readings = (dequantize(codes, scale, block, dtype=dtype) for dtype in FLOAT_TYPES)
        if any(torch.equal(reading.to(values.dtype), values) for reading in readings):
            weight.copy_(codes)
            return

    old_codes, old_scale = weight.clone(), None if scale is None else scale.clone()
    old = dequantize(old_codes, old_scale, block, dtype=values.dtype).float()
    requantize(weight, scale, scheme, values)
    update = values.float() - old
    if not _is_lost(update, old, dequantize(weight, scale, block, dtype=values.dtype) - old):
        return

    if scale is not None and old_scale is not None:
        fresh, stale = scale.float(), old_scale.float()
        scale.copy_(torch.where(fresh > stale * _HEADROOM, fresh, stale))
    unit, old_unit = (_scale_of_each(weight, each, block) for each in (scale, old_scale))
    exact = old_codes.float() * (old_unit / unit) + update / unit
    weight.copy_(_round_stochastically(exact, update < 0, weight.dtype))


def _is_lost(update: Tensor, old: Tensor, rounded: Tensor) -> bool:
    """Whether an update is small, and its rounded form goes too short or too long a way."""
    size = update.square().sum()
    is_small = size < _SMALL**2 * (old * (update != 0)).square().sum()
    is_off = ((rounded * update).sum() - size).abs() > _TOLERANCE * size
    # If nothing at all has changed, these are the floats that the weight was made from.
    return bool(is_small & is_off & rounded.any())


def _scale_of_each(weight: Tensor, scale: Tensor | None, block: Block | None) -> Tensor:
    return dequantize(torch.ones_like(weight), scale, block, dtype=torch.float32)


def _round_stochastically(exact: Tensor, falls: Tensor, dtype: torch.dtype) -> Tensor:
    """Each place has a fixed threshold, which counts in the direction in which its weight moves.

    So all ranks round alike, and the opposite update takes back nearly every step.
    """
    limits = torch.finfo(dtype)
    binade = torch.exp2(torch.frexp(exact).exponent - 1.0).clamp(min=limits.tiny)
    step = torch.where(falls, -binade, binade) * limits.eps
    # Multiples of the golden ratio, in 32-bit fixed point, spread evenly between 0 and 1.
    places = torch.arange(exact.numel(), device=exact.device).view(exact.shape)
    thresholds = ((places * 0x9E3779B9 >> 16 & 0xFFFF) + 0.5) / 2**16
    return (torch.ceil(exact / step - thresholds) * step).clamp(-limits.max, limits.max)
