"""Runs a linear layer whose tensors are DTensors, as PyTorch's own styles make them, on its shards.

Each rank quantizes its own parts with scales of their own, so ranks exchange no scales.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from mirgemm._fakes.checks import fail


class _Layout(NamedTuple):
    """How the tensors of a product lie along one dimension of the mesh."""

    x: Placement
    weight: Placement
    y: Placement
    grad_x: Placement
    grad_weight: Placement


def on_shards(
    linear: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if not isinstance(x, DTensor) or not isinstance(weight, DTensor):
        fail(f"input must be a DTensor, as the weight is, got {type(x).__name__}")
    mesh, last = weight.device_mesh, x.dim() - 1
    layouts = [_layout(*pair, last) for pair in zip(x.placements, weight.placements, strict=True)]
    of_x, of_weight, of_y, of_grad_x, of_grad_weight = zip(*layouts, strict=True)
    part = linear(
        x.redistribute(mesh, of_x).to_local(grad_placements=of_grad_x),
        weight.redistribute(mesh, of_weight).to_local(grad_placements=of_grad_weight),
    )
    # Left to itself, DTensor takes all shards to be as large as this one.
    shape = Size([*x.shape[:-1], weight.shape[0]])
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    y: Tensor = DTensor.from_local(part, mesh, of_y, shape=shape, stride=strides)
    return y if bias is None else y + bias.to(y.dtype)  # after the sum, so that it counts once


def _layout(x: Placement, weight: Placement, last: int) -> _Layout:
    whole, terms, columns = Replicate(), Partial(), Shard(last)
    if weight.is_shard(0):
        return _Layout(whole, weight, y=columns, grad_x=terms, grad_weight=weight)
    if weight.is_shard(1):
        return _Layout(columns, weight, y=terms, grad_x=columns, grad_weight=weight)
    if x.is_shard() and not x.is_shard(last):  # each rank has some of the tokens
        return _Layout(x, whole, y=x, grad_x=x, grad_weight=terms)
    return _Layout(whole, whole, y=whole, grad_x=whole, grad_weight=whole)
