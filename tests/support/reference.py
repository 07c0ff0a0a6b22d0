"""The operators in plain PyTorch. Nothing here may call mirgemm."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch.nn.functional import pad


class Product(NamedTuple):
    exact: torch.Tensor  # X Wᵀ + bias, in float64
    magnitude: torch.Tensor  # |X| |W|ᵀ + |bias|, which bounds each element's rounding errors


def _spread(scale, shape, block):
    """Turns a scale of any form into float32 values that broadcast to `shape`."""
    scale = scale.float()
    if block is None:
        return scale.reshape(()) if scale.numel() == 1 else scale.reshape(*shape[:-1], 1)
    for dim in (-1, -2)[: len(shape)]:
        cells = torch.arange(shape[dim], device=scale.device) // block[dim]
        scale = scale.index_select(dim, cells)
    return scale


def _group_amax(magnitudes, block, per_tensor):
    # The padding zeros complete edge blocks, and give an empty group its amax.
    if per_tensor:
        return pad(magnitudes.flatten(), (0, 1)).amax()
    if block is None:
        return pad(magnitudes, (0, 1)).amax(-1, keepdim=True)
    for dim in (-1, -2)[: magnitudes.dim()]:
        lines = magnitudes.transpose(dim, -1)
        length = lines.shape[-1]
        width = min(block[dim], max(length, 1))
        groups = pad(lines, (0, -length % width)).unflatten(-1, (-(-length // width), width))
        magnitudes = groups.amax(-1).transpose(dim, -1)
    return magnitudes.contiguous()


def _computed_scale(amax, fmax, pow2, amax_limit):
    if amax_limit is not None:
        amax = amax.clamp(max=amax_limit)
    # On CUDA, dividing by a Python number multiplies by its reciprocal.
    scale = (amax / torch.full_like(amax, fmax)).clamp(min=2.0**-126)
    if not pow2:
        return scale
    powers = torch.tensor([2.0**exponent for exponent in range(-126, 128)], device=amax.device)
    return powers[torch.bucketize(scale, powers)]


def quantize(
    x, block=None, scale=None, *, per_tensor=False, dtype=None, pow2=False, amax_limit=None
):
    dtype = dtype or torch.float8_e4m3fn
    fmax = torch.finfo(dtype).max
    x = x.float().contiguous()
    if scale is None:
        amax = _group_amax(x.abs().nan_to_num(nan=0, posinf=0), block, per_tensor)
        scale = _computed_scale(amax, fmax, pow2, amax_limit)
    scale = scale.float()
    scaled = x * _spread(torch.ones_like(scale) / scale, x.shape, block)
    codes = scaled.clamp(-fmax, fmax).to(dtype).view(torch.uint8)
    return codes.masked_fill(~x.isfinite(), 0x7F).view(dtype), scale


def dequantize(q, scale=None, block=None, *, dtype=None):
    values = q.float() if scale is None else q.float() * _spread(scale, q.shape, block)
    return values.to(dtype or torch.bfloat16)


def _values(tensor, scale, block, divides=False):
    values = tensor.float().double()
    if scale is None:
        return values
    scale = _spread(scale, tensor.shape, block).double()
    return values / scale if divides else values * scale


def fp8_mm(x, w, x_scale=None, w_scale=None, bias=None, *, x_block=None, w_block=None, **options):
    """Takes `mirgemm.fp8_mm`'s arguments, for an x that needs no quantizing."""
    assert options.get("act_quant", "none") == "none"
    x = _values(x, x_scale, x_block)
    w = _values(w, w_scale, w_block, options.get("w_scale_divides", False))
    return _product(x, w, bias)


def _product(x, w, bias):
    bias = x.new_zeros(()) if bias is None else bias.double()
    return Product(x @ w.T + bias, x.abs() @ w.abs().T + bias.abs())


def expert_rows(offsets, rows):
    """A slice for each expert, from the running maximum of the offsets within [0, rows]."""
    ends = (min(end, rows) for end in accumulate(offsets.tolist(), max, initial=0))
    return [slice(*bounds) for bounds in pairwise(ends)]


def expert_weights(w, w_scale=None, w_block=None, w_scale_divides=False, **_others):
    """W in float64, [E, N, K]."""
    if w_scale is not None and w_block is None and w_scale.numel() == len(w):
        w_scale = w_scale.float().reshape(-1, 1).expand(w.shape[:-1])
    return _values(w, w_scale, w_block, w_scale_divides)


def fp8_grouped_mm(x, w, offsets, x_scale=None, bias=None, x_block=None, **options):
    """Takes `mirgemm.fp8_grouped_mm`'s arguments by keyword, for an x that needs no quantizing."""
    assert options.get("act_quant", "none") == "none"
    x, w = _values(x, x_scale, x_block), expert_weights(w, **options)
    exact, magnitude = x.new_zeros(2, len(x), w.shape[1])
    for expert, rows in enumerate(expert_rows(offsets, len(x))):
        if rows.stop > rows.start:
            own_bias = None if bias is None else bias[expert]
            exact[rows], magnitude[rows] = _product(x[rows], w[expert], own_bias)
    return Product(exact, magnitude)


def quantized_beforehand(arguments):
    """The same product, dense or grouped, with the FP8 x and scale that `act_quant` stands for."""
    x, scale, mode = arguments["x"], arguments.get("x_scale"), arguments.get("act_quant", "none")
    if mode == "none":
        return arguments
    if "offsets" in arguments:
        rows = expert_rows(arguments["offsets"], len(x))
        x = x.clone()
        x[rows[-1].stop if rows else 0 :] = 0
        if scale is not None and scale.numel() != 1:
            by_expert, scale = scale, torch.ones(len(x), device=x.device)
            for own, value in zip(rows, by_expert.float(), strict=True):
                scale[own] = value
    block = None
    if mode == "group":
        block = 1, (arguments.get("x_block") or arguments.get("w_block") or (128,))[-1]
    rule = {"pow2": arguments.get("act_pow2"), "amax_limit": arguments.get("act_amax_limit")}
    q, scale = quantize(x, block, scale, per_tensor=mode == "tensor", **rule)
    return arguments | {"x": q, "x_scale": scale, "x_block": block, "act_quant": "none"}
