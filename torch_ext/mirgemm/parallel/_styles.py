"""The two styles. Each rank runs an ordinary product on its own shard."""

import math
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from torch import Size, Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from mirgemm.nn import Fp8Linear
from mirgemm.nn._functional import fp8_linear, refuse_fp8
from mirgemm.parallel._sharding import Cut, local, shard


class _Fp8Style(ParallelStyle):
    """Shards an ``Fp8Linear``, and passes other modules on to one of PyTorch's styles."""

    _WEIGHT_DIM: ClassVar[int]

    @abstractmethod
    def _forward(
        self, layer: Fp8Linear, mesh: DeviceMesh, cut: Cut | None, input: Tensor
    ) -> Tensor: ...

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Fp8Linear):
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        cut = shard(module, self._WEIGHT_DIM, device_mesh, self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh, cut)
        return module


class Fp8ColwiseParallel(_Fp8Style, ColwiseParallel):
    """``ColwiseParallel``, with its arguments, that can also split an ``Fp8Linear`` along N.

    The weight, the bias, and row and block scales become ``Shard(0)``, and single scales are
    replicated. The result differs from the unsharded one only by rounding.
    """

    _WEIGHT_DIM = 0

    def _forward(
        self, layer: Fp8Linear, mesh: DeviceMesh, cut: Cut | None, input: Tensor
    ) -> Tensor:
        refuse_fp8("input", input)
        x = _whole(input, mesh, self.input_layouts[0], layer.in_features)
        # Each rank's columns of y give one term of the gradient.
        own = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        y = _whole(_product(layer, cut, own, layer.bias), mesh, Shard(-1), layer.out_features)
        y = y.redistribute(placements=self.output_layouts)
        return y.to_local() if self.use_local_output else y


class Fp8RowwiseParallel(_Fp8Style, RowwiseParallel):
    """``RowwiseParallel``, with its arguments, that can also split an ``Fp8Linear`` along K.

    Each rank quantizes its own part of the input, with scales that it computes from that part.

    The weight and block scales become ``Shard(1)``. Other scales and the bias are replicated, and
    the bias is added after the sum. The result differs from the unsharded one by quantization
    error, but only by rounding with ``"weight_only"``, with an ``input_scale``, or with ``"block"``
    and shards of whole groups.
    """

    _WEIGHT_DIM = 1

    def _forward(
        self, layer: Fp8Linear, mesh: DeviceMesh, cut: Cut | None, input: Tensor
    ) -> Tensor:
        refuse_fp8("input", input)
        x = _whole(input, mesh, self.input_layouts[0], layer.in_features)
        own = x.redistribute(placements=[Shard(-1)]).to_local()
        terms = DTensor.from_local(_product(layer, cut, own, bias=None), mesh, [Partial()])
        y: Tensor = terms.redistribute(placements=self.output_layouts)
        if layer.bias is not None:
            y = (y + layer.bias).to(y.dtype)  # after the sum, so that it counts once
        return local(y) if self.use_local_output else y


def _product(layer: Fp8Linear, cut: Cut | None, x: Tensor, bias: Tensor | None) -> Tensor:
    stored = layer._quantized_tensors()
    scale, scheme = local(stored.get("weight_scale")), layer._scheme
    if cut is not None and scale is not None:
        scale, scheme = cut.apply(scale, scheme)
    weight, input_scale = local(stored["weight"]), local(stored.get("input_scale"))
    return fp8_linear(x, weight, input_scale, scale, local(bias), scheme, layer._training_recipe)


def _whole(tensor: Tensor, mesh: DeviceMesh, layout: Placement, width: int) -> DTensor:
    """The DTensor, ``width`` wide, of which a plain tensor is this rank's part."""
    if isinstance(tensor, DTensor):
        return tensor
    if not isinstance(layout, Shard) or layout.dim not in (-1, tensor.dim() - 1):
        return DTensor.from_local(tensor, mesh, [layout])
    # Left to itself, DTensor takes all shards to be as wide as this one.
    shape = Size([*tensor.shape[:-1], width])
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(tensor.contiguous(), mesh, [layout], shape=shape, stride=strides)
