"""The facade of one rank's part of a weight that FSDP2 has sharded.

FSDP2 makes a float DTensor of each parameter. This facade becomes that DTensor's local tensor, so
a rank holds and gathers FP8 codes alone. The scale is a buffer, which every rank has whole.

A state dict holds the codes as an FP8 DTensor, and plain scales.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirgemm._facades.weight import Ownership, WeightFacade
from mirgemm._fakes.checks import fail
from mirgemm._library import Operator
from mirgemm._torch_private import LOCAL_TENSOR, with_local

if TYPE_CHECKING:  # slow to import
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement, Shard


@dataclass(frozen=True)
class Sharding:
    """How a weight of this shape is spread over the ranks."""

    mesh: "DeviceMesh"
    placements: "tuple[Placement, ...]"
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "Sharding":
        spread = cast("DTensor", tensor)
        return cls(spread.device_mesh, spread.placements, spread.shape)

    def own_part(self, whole: Tensor) -> Tensor:
        """A view of what this rank holds."""
        for axis, placement in enumerate(self.placements):
            if placement.is_shard():
                dim = cast("Shard", placement).dim
                size = whole.shape[dim]
                step = math.ceil(size / self.mesh.size(axis))
                start = min(step * self.mesh.get_local_rank(axis), size)
                whole = whole.narrow(dim, start, min(step, size - start))
        return whole

    def outline(self) -> Tensor:
        """The whole weight's shape and strides, with no memory."""
        return torch.empty(self.shape, device="meta")

    def gather(self, part: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        layout: dict[str, Any] = {"shape": self.shape, "stride": self.outline().stride()}
        return DTensor.from_local(part, self.mesh, self.placements, **layout).full_tensor()


class ShardFacade(WeightFacade):
    """Reads as the shard's scaled values. A write may change the scale, so all ranks take part."""

    sharding: Sharding

    @classmethod
    def of(
        cls, codes: Tensor, dtype: torch.dtype, sharding: Sharding, owner: Ownership | None
    ) -> "ShardFacade":
        facade = cls(codes, None, None, dtype)
        facade.sharding, facade.owner = sharding, owner
        return facade

    def _like(self, *args: Any, **kwargs: Any) -> WeightFacade:
        facade = cast(ShardFacade, super()._like(*args, **kwargs))
        facade.sharding = self.sharding
        return facade

    def _whole_values(self, dtype: torch.dtype) -> Tensor:
        # With zeros for the other ranks' codes, the scale fits as it is.
        layer, name = self._layer()
        whole = self.stored.new_zeros(self.sharding.shape)
        self.sharding.own_part(whole).copy_(self._codes())
        values = layer._facade_of(name, whole)._read(dtype)
        return self.sharding.own_part(values).clone(memory_format=torch.contiguous_format)

    def _store(self, values: Tensor) -> None:
        layer, name = self._layer()
        whole = self.sharding.gather(self._codes().view(torch.uint8)).view(self.stored.dtype)
        scale = layer._facade_of(name, whole).scale
        layer._rewrite(name, whole, scale, self.sharding.gather(values))
        self._codes().copy_(self.sharding.own_part(whole))

    def _check_writable(self) -> None:
        pass

    def _operand(self, is_paired: bool | None) -> Tensor:
        return self.clone()

    def _is_like(self, other: WeightFacade) -> bool:
        return self.owner == other.owner and super()._is_like(other)

    # FSDP2 pads a short shard: it copies it to the start of new zeros, and keeps a view of that.

    def _without_values(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if operator is torch.ops.aten.new_zeros.default and kwargs.get("dtype") is None:
            size = torch.Size(args[0])
            if size[1:] == self.shape[1:] and size > self.shape:
                return self._like(self.stored.new_zeros(size), None)
        return super()._without_values(operator, args, kwargs)

    def _part(self, codes: Tensor) -> WeightFacade:
        part = super()._part(codes)
        shape = self.sharding.own_part(self.sharding.outline()).shape
        is_all = codes.shape == shape and codes.is_contiguous() and part.offset == 0
        return self._like(codes, None) if is_all else part

    def untyped_storage(self) -> torch.UntypedStorage:
        """FSDP2 compares its address with that of the floats which it made."""
        return self.stored.untyped_storage()

    # FSDP2's hooks for a tensor that is gathered in another form. Gloo moves bytes, but not FP8.

    def fsdp_pre_all_gather(
        self, mesh: "DeviceMesh", size: torch.Size, stride: object, module: object, policy: object
    ) -> tuple[tuple[Tensor], None]:
        codes = self.stored.view(torch.uint8)
        if self.shape[1:] == size[1:]:
            if missing := math.ceil(size[0] / mesh.size()) - len(codes):
                codes = F.pad(codes, (0, 0) * (codes.dim() - 1) + (0, missing))
        elif codes.numel() * mesh.size() != size.numel():
            fail("FSDP2 can shard an FP8 weight unevenly only along its first dimension")
        return (codes,), None

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        self._layer()[0]._float_dtype = dtype  # that of the mixed-precision policy
        return (outputs[0].view(self.stored.dtype), ()) if out is None else None

    # A copy would be parted from the layer that has its scale, so it holds the values.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (self.dtype, self.sharding, self.owner)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], rest: Any, *outline: object
    ) -> "ShardFacade":
        return ShardFacade.of(inner["stored"], *rest)


def is_shard(value: object) -> bool:
    """Whether it is FSDP2's parameter for an FP8 weight."""
    return isinstance(getattr(value, LOCAL_TENSOR, None), ShardFacade)


def sharded_codes(value: Tensor) -> Tensor:
    """The FP8 DTensor that such a parameter stands for. Any other tensor is returned as it is."""
    if not is_shard(value):
        return value
    codes = with_local(value, getattr(value, LOCAL_TENSOR).stored)
    return nn.Parameter(codes, value.requires_grad)


def show_codes(shard: Tensor, codes: Tensor, dtype: torch.dtype) -> None:
    """Has such a parameter, which FSDP2 holds, stand for another FP8 DTensor."""
    old = getattr(shard, LOCAL_TENSOR)
    if Sharding.of(codes) != old.sharding:
        fail("the codes of an FP8 weight must be sharded as FSDP2 has sharded the weight")
    local = ShardFacade.of(getattr(codes, LOCAL_TENSOR).detach(), dtype, old.sharding, old.owner)
    torch.utils.swap_tensors(shard, nn.Parameter(with_local(shard, local), shard.requires_grad))


def adopt_shard(shard: Tensor, weight: WeightFacade) -> bool:
    """Puts codes in the place of the floats in a DTensor. False if those are not the weight's."""
    sharding, floats = Sharding.of(shard), getattr(shard, LOCAL_TENSOR)
    if (shard.shape, shard.dtype) != (weight.shape, floats.dtype):
        return False
    values = sharding.own_part(weight._read(shard.dtype)).to(floats.device)
    if not floats.is_meta and not values.allclose(floats, 0, 0, equal_nan=True):
        return False
    codes = torch.empty_like(floats, dtype=weight.stored.dtype)
    codes.copy_(sharding.own_part(weight.stored.detach()))
    setattr(shard, LOCAL_TENSOR, ShardFacade.of(codes, shard.dtype, sharding, weight.owner))
    if (memory := floats.untyped_storage()).resizable():  # as pinned memory is not
        memory.resize_(0)  # FSDP2 would hold it until the first forward pass
    return True
