"""Quantizes new values into an FP8 weight and a scale that already exist."""

import torch
from torch import Tensor

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._ops import dequantize, quantize
from mirgemm.nn._scheme import Scheme


@torch.no_grad()
def rewrite(weight: Tensor, scale: Tensor | None, scheme: Scheme, values: Tensor) -> None:
    """As ``requantize``, but keeps a scale that holds the values exactly.

    So values that were read from a weight, to be broadcast or restored, give back its very bits.
    """
    if weight.is_meta:
        return
    values = values if values.dtype in FLOAT_TYPES else values.float()
    if scale is not None:
        codes, _ = quantize(values, scheme.w_block, scale, dtype=weight.dtype)
        if torch.equal(dequantize(codes, scale, scheme.w_block, dtype=values.dtype), values):
            weight.copy_(codes)
            return
    requantize(weight, scale, scheme, values)


@torch.no_grad()
def requantize(weight: Tensor, scale: Tensor | None, scheme: Scheme, values: Tensor) -> None:
    """Overwrites ``weight`` and ``scale``, whose form and dtypes stay as they are."""
    if scale is None:
        one = torch.ones((), device=values.device)
        weight.copy_(quantize(values, scale=one, dtype=weight.dtype)[0])
        return

    q, new_scale = quantize(
        values,
        scheme.w_block,
        per_tensor=scheme.w_block is None and scale.numel() == 1,
        dtype=weight.dtype,
        # Formats that have powers of two for their activations have them for their weights too.
        pow2=scale.dtype == torch.float8_e8m0fnu or scheme.act_pow2,
    )
    if scale.itemsize == 2:
        # The values have to match the scale as it is stored, which must not be 0 or infinite.
        limits = torch.finfo(scale.dtype)
        new_scale = new_scale.clamp(limits.tiny * limits.eps, limits.max).to(scale.dtype)
        q, _ = quantize(values, scheme.w_block, new_scale, dtype=weight.dtype)
    weight.copy_(q)
    scale.copy_(new_scale.view(scale.shape))
