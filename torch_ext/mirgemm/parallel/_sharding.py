"""Turns a layer's tensors into DTensors, so that each rank holds the scales of its own values."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from mirgemm.nn import Fp8Linear
from mirgemm.nn._scheme import Scheme


def shard(layer: Fp8Linear, dim: int, mesh: DeviceMesh, source_rank: int | None) -> None:
    """Splits the weight along N (``dim`` 0) or K (1), in place."""
    if isinstance(layer.weight, DTensor):
        raise ValueError("mirgemm: this Fp8Linear is sharded already")

    def distribute(tensor: Tensor, is_split: bool) -> DTensor:
        placement = Shard(dim) if is_split else Replicate()
        return _distribute(tensor.detach(), mesh, placement, source_rank)

    scheme, scale = layer._scheme, layer.weight_scale
    if scale is not None:
        scale, scheme = _recut(scale, scheme, dim, layer.weight.shape[dim], mesh.size())
        varies = scheme.w_block is not None or (dim == 0 and scale.numel() != 1)
        scale = distribute(scale, varies)
    weight = nn.Parameter(distribute(layer.weight, True), requires_grad=False)
    bias, input_scale = layer.bias, layer.input_scale
    if bias is not None:
        bias = nn.Parameter(distribute(bias, dim == 0), bias.requires_grad)
    if input_scale is not None:
        input_scale = distribute(input_scale, False)

    # Only now, so that a collective that fails leaves the layer whole.
    layer.weight, layer.weight_scale, layer._scheme = weight, scale, scheme
    layer.bias, layer.input_scale = bias, input_scale


def _recut(scale: Tensor, scheme: Scheme, dim: int, size: int, ranks: int) -> tuple[Tensor, Scheme]:
    """Repeats scales over smaller blocks, such that no shard ends inside one. No value changes.

    DTensor gives each rank but the last ones ``ceil(size / ranks)`` of a dimension. Once blocks
    divide that, the same rule gives each rank the cells of its own blocks.
    """
    shard_size = -(-size // ranks)
    if scheme.w_block is None or shard_size == size:
        return scale, scheme
    block = list(scheme.w_block)
    step = math.gcd(block[dim], shard_size)
    cells = torch.arange(0, size, step, device=scale.device) // block[dim]
    scale = _portable(scale).index_select(dim, cells).view(scale.dtype)

    if scheme.act_quant == "group" and scheme.x_block is None:
        scheme = replace(scheme, x_block=(1, block[1]))  # or its groups would shrink too
    block[dim] = step
    return scale, replace(scheme, w_block=(block[0], block[1]))


def _distribute(
    tensor: Tensor, mesh: DeviceMesh, placement: Placement, source_rank: int | None
) -> DTensor:
    whole = distribute_tensor(_portable(tensor), mesh, [placement], src_data_rank=source_rank)
    local = whole.to_local().view(tensor.dtype)
    return DTensor.from_local(local, mesh, [placement], shape=whole.shape, stride=whole.stride())


def _portable(tensor: Tensor) -> Tensor:
    """Views FP8 as bytes, which every collective and kernel can move."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
