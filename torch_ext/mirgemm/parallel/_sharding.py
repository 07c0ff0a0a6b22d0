"""Turns a layer's tensors into DTensors, so that each rank holds the scales of its own values."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from mirgemm.nn import Fp8Experts, Fp8Linear
from mirgemm.nn._float_experts import bias_names_of
from mirgemm.nn._scheme import Scheme

_MaybeTensor = TypeVar("_MaybeTensor", bound=Tensor | None)


@dataclass(frozen=True)
class Cut:
    """A rank's part of a weight, in smaller blocks, for shards that end inside the layer's own.

    The layer keeps its whole grid, so that its state is the same for any number of ranks.
    """

    dim: int
    step: int  # the size of the smaller blocks
    first: int
    count: int

    def apply(self, grid: Tensor, scheme: Scheme) -> tuple[Tensor, Scheme]:
        """Repeats scales over the part's blocks, which changes no value.

        A stored result would go stale, as distributed checkpoints load by writing into the grid.
        """
        assert scheme.w_block is not None
        block = list(scheme.w_block)
        repeats = block[self.dim] // self.step
        cell, skipped = divmod(self.first, repeats)
        cells = _portable(grid).narrow(self.dim, cell, -(-(skipped + self.count) // repeats))
        scale = cells.repeat_interleave(repeats, self.dim).narrow(self.dim, skipped, self.count)

        if scheme.act_quant == "group" and scheme.x_block is None:
            scheme = replace(scheme, x_block=(1, block[1]))  # or its groups would shrink too
        block[self.dim] = self.step
        return scale.view(grid.dtype), replace(scheme, w_block=(block[0], block[1]))


def shard(layer: Fp8Linear, dim: int, mesh: DeviceMesh, source_rank: int | None) -> Cut | None:
    """Splits the weight along N (``dim`` 0) or K (1), in place. Says how that cuts its blocks."""
    stored = layer._quantized_tensors()
    if isinstance(stored["weight"], DTensor):
        raise ValueError("mirgemm: this Fp8Linear is sharded already")

    def distribute(tensor: Tensor, is_split: bool) -> DTensor:
        placement = Shard(dim) if is_split else Replicate()
        return _distribute(tensor.detach(), mesh, placement, source_rank)

    cut, scale = _cut_of(layer, dim, mesh), stored.get("weight_scale")
    if scale is not None:
        varies = layer._scheme.w_block is not None or (dim == 0 and scale.numel() != 1)
        scale = distribute(scale, varies and cut is None)
    weight = nn.Parameter(distribute(stored["weight"], True), requires_grad=False)
    bias, input_scale = layer.bias, layer.input_scale
    if bias is not None:
        bias = nn.Parameter(distribute(bias, dim == 0), bias.requires_grad)
    if input_scale is not None:
        input_scale = distribute(input_scale, False)

    # Only now, so that a collective that fails leaves the layer whole.
    layer.weight, layer.weight_scale = weight, scale
    layer.bias, layer.input_scale = bias, input_scale
    return cut


def shard_experts(module: Fp8Experts, mesh: DeviceMesh, source_rank: int | None) -> int:
    """Splits every tensor along its experts, in place. Returns this rank's first expert."""
    tensors = module._quantized_tensors()
    if isinstance(tensors["down_proj"], DTensor):
        raise ValueError("mirgemm: this Fp8Experts is sharded already")
    tensors |= {name: module.get_parameter(name) for name in bias_names_of(module)}
    shards = {
        name: _distribute(tensor.detach(), mesh, Shard(0), source_rank)
        for name, tensor in tensors.items()
    }
    # Only now, so that a collective that fails leaves the module whole.
    for name, part in shards.items():
        is_parameter = isinstance(tensors[name], nn.Parameter)
        setattr(
            module, name, nn.Parameter(part, tensors[name].requires_grad) if is_parameter else part
        )
    return mesh.get_local_rank() * -(-module.num_experts // mesh.size())


def local(tensor: _MaybeTensor) -> Tensor | _MaybeTensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _cut_of(layer: Fp8Linear, dim: int, mesh: DeviceMesh) -> Cut | None:
    """None unless a shard ends inside a block.

    DTensor gives each rank but the last ones ``ceil(size / ranks)`` of a dimension. Where blocks
    divide that, the same rule gives each rank the cells of its own blocks.
    """
    block, size = layer._scheme.w_block, layer.weight.shape[dim]
    shard_size = -(-size // mesh.size())
    if block is None or shard_size == size or shard_size % block[dim] == 0:
        return None
    start = mesh.get_local_rank() * shard_size
    length = max(0, min(shard_size, size - start))
    step = math.gcd(block[dim], shard_size)
    return Cut(dim, step, first=start // step if length else 0, count=-(-length // step))


def _distribute(
    tensor: Tensor, mesh: DeviceMesh, placement: Placement, source_rank: int | None
) -> DTensor:
    whole = distribute_tensor(_portable(tensor), mesh, [placement], src_data_rank=source_rank)
    own = whole.to_local().view(tensor.dtype)
    return DTensor.from_local(own, mesh, [placement], shape=whole.shape, stride=whole.stride())


def _portable(tensor: Tensor) -> Tensor:
    """Views FP8 as bytes, which every collective and kernel can move."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
