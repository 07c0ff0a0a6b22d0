"""Quantizes new values into an FP8 weight and a scale that already exist."""

import torch
from torch import Tensor

from mirgemm._ops import quantize
from mirgemm.nn._scheme import Scheme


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
