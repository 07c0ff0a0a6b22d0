"""The facade of an FP8 weight: a float tensor whose values are computed whenever they are read."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._facades.base import (
    USE_STATE_DICT,
    Facade,
    is_collective,
    mapped,
    tensors_in,
    written_by,
)
from mirgemm._facades.scale import note_source
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, fail
from mirgemm._library import Operator
from mirgemm._ops import Block, dequantize
from mirgemm._torch_private import PARAMETER_MARK, PIN_MEMORY, TO_COPY, without_torch_function

aten = torch.ops.aten


class Owner(Protocol):
    """The layer that a weight belongs to."""

    _float_dtype: torch.dtype
    _is_fully_sharded: bool

    def _facade_of(self, name: str, codes: Tensor) -> "WeightFacade":
        """What its weight of this name would be with these codes."""

    def _rewrite(self, name: str, codes: Tensor, scale: Tensor | None, values: Tensor) -> None:
        """Quantizes values into tensors that are laid out like those of its weight of this name."""


Ownership: TypeAlias = tuple[weakref.ref[Owner], str]


class WeightFacade(Facade):
    """Reads give the scaled values, and writes quantize. Views and moves are facades too.

    Attributes:
        stored: The FP8 codes.
        scale: That of the whole weight, with ``block`` as in ``dequantize``.
        whole: In a view, the codes of the whole weight, or else None.
        offset: Where a view's codes start among those.
        owner: The layer, and the weight's name in it. A weight that has none is read-only.
    """

    scale: Tensor | None
    block: Block | None
    whole: Tensor | None
    offset: int
    owner: Ownership | None = None

    def __new__(
        cls,
        stored: Tensor,
        scale: Tensor | None,
        block: Block | None,
        dtype: torch.dtype,
        whole: Tensor | None = None,
        offset: int = 0,
    ) -> Self:
        facade = cls._around(stored, dtype, offset)
        facade.scale, facade.block, facade.whole, facade.offset = scale, block, whole, offset
        return facade

    def shows(self, scale: Tensor | None, block: Block | None, dtype: torch.dtype) -> bool:
        """Whether it is up to date with these, and with the device of its codes."""
        own = self.block, self.dtype, self.device
        return self.scale is scale and own == (block, dtype, self.stored.device)

    def _like(
        self, stored: Tensor, scale: Tensor | None, whole: Tensor | None = None, offset: int = 0
    ) -> "WeightFacade":
        # Detached, they keep their memory when the weight is given other data.
        scale, whole = mapped(Tensor.detach, (scale, whole))
        facade = type(self)(stored, scale, self.block, self.dtype, whole, offset)
        facade.owner = self.owner
        return facade

    def _codes(self) -> Tensor:
        """Those of the whole weight."""
        return self.stored if self.whole is None else self.whole

    # Reading

    def _whole_values(self, dtype: torch.dtype) -> Tensor:
        """Laid out like the codes, so that a view has the same strides in both."""
        codes = self._codes()
        if hasattr(codes, "device_mesh"):
            _refuse_sharded()
        if codes.is_meta:
            values = torch.empty_like(codes, dtype=dtype)
        else:
            # An offloaded weight's scale stays where the layer runs.
            scale = None if self.scale is None else self.scale.to(codes.device)
            exact = dtype if dtype in FLOAT_TYPES else torch.float32
            if scale is not None and scale.dim() == 1 and codes.dim() == 3:
                scale = scale[:, None].expand(codes.shape[:2])  # one for each expert
            values = dequantize(codes.detach(), scale, self.block, dtype=exact).to(dtype)
        if values.stride() == codes.stride():
            return values
        return values.new_empty_strided(codes.shape, codes.stride()).copy_(values)

    def _cut_from(self, values: Tensor) -> Tensor:
        if self.whole is None:
            return values
        return values.as_strided(self.stored.shape, self.stored.stride(), self.offset)

    def _read(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._cut_from(self._whole_values(dtype or self.dtype))

    def _operand(self, is_paired: bool | None) -> Tensor:
        if is_paired is None:
            return self.clone()
        if not is_paired and self.scale is not None:
            fail("an FP8 layer's weight came without its scale: pass layer.weight_scale too")
        return self.stored

    @classmethod
    def _dispatch(cls, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        first = args[0] if args else None
        if isinstance(first, WeightFacade):
            result = first._without_values(operator, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        if any(tensor.dtype in FP8_TYPES for tensor in tensors_in((args, kwargs))):
            fail(f"{operator} would mix a weight's values with FP8 codes; {USE_STATE_DICT}")

        written = [t for t in written_by(operator, args, kwargs) if isinstance(t, WeightFacade)]
        wholes = {id(each): each._whole_values(each.dtype) for each in written}
        parts = {id(each): each._cut_from(wholes[id(each)]) for each in written}

        def values(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, WeightFacade):
                return tensor
            return parts[id(tensor)] if id(tensor) in parts else tensor._read()

        result = operator(*mapped(values, args), **mapped(values, kwargs))
        if written and is_collective(operator):
            work = result[-1] if isinstance(result, tuple) else result
            torch.distributed.Work.unbox(work).wait()
        for each in written:
            each._write(wholes[id(each)], each._cut_from(wholes[id(each)]), parts[id(each)])
        facades = {id(parts[id(each)]): each for each in written}
        return mapped(lambda tensor: facades.get(id(tensor), tensor), result)

    def _without_values(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The result of an operator that needs no float copy in the shown dtype, if it is one."""
        name = operator.overloadpacket.__name__
        if operator is aten.view.dtype and args[0] != self.dtype:
            if args[0].itemsize != 1:
                fail(f"an FP8 weight has no bits to view as {args[0]}; {USE_STATE_DICT}")
            return self.stored.detach().view(args[0])
        if operator in (aten.detach.default, aten.alias.default, aten.view.dtype):
            return self._like(self.stored.detach(), self.scale, self.whole, self.offset)
        if operator.is_view:
            if hasattr(self.stored, "device_mesh"):
                _refuse_sharded()
            return mapped(self._part, operator(self.stored.detach(), *args, **kwargs))
        if operator is TO_COPY:
            return self._copy(kwargs)
        if operator is PIN_MEMORY and self.whole is None:
            return self._like(*mapped(Tensor.pin_memory, (self.stored.detach(), self.scale)))
        if operator is aten.is_pinned.default:
            return self.stored.is_pinned()
        if operator is aten.record_stream.default:
            mapped(lambda tensor: operator(tensor, *args), (self.stored, self.scale))
            return None
        if name.startswith("new_") or name.endswith("_like"):
            outline = torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
            return operator(outline, *args, **kwargs)
        if operator is aten.copy_.default and self._copy_codes(args[0]):
            return self
        return NotImplemented

    def _is_part(self) -> bool:
        return self.whole is not None

    def _part(self, codes: Tensor) -> "WeightFacade":
        offset = self.offset + codes.storage_offset() - self.stored.storage_offset()
        return self._like(codes, self.scale, self._codes(), int(offset))

    def _copy(self, options: Mapping[str, Any]) -> Tensor:
        """A cast gives the values. A whole weight that only moves stays FP8."""
        dtype, device = options.get("dtype") or self.dtype, options.get("device") or self.device
        if dtype in FP8_TYPES:
            fail(f"a cast to {dtype} would round a weight's scaled values; {USE_STATE_DICT}")
        if dtype != self.dtype or device == self.device or self.whole is not None:
            return TO_COPY(self._read(dtype), **options)  # type: ignore[no-any-return]
        move = {**options, "dtype": None}
        return self._like(*mapped(lambda t: TO_COPY(t.detach(), **move), (self.stored, self.scale)))

    # Writing

    def _layer(self) -> tuple[Owner, str]:
        layer = self.owner and self.owner[0]()
        if self.owner is None or layer is None:
            fail(
                "this FP8 weight cannot be changed in compiled code, or apart from its layer: "
                "use layer.requantize_(values)"
            )
        return layer, self.owner[1]

    def _write(self, values: Tensor, before: Tensor, after: Tensor) -> None:
        """Takes the whole weight's values, and the part that an operator has written to."""
        if after.shape != before.shape:  # as out= can do
            fail(f"an FP8 weight of shape {list(before.shape)} cannot be resized")
        self._check_writable()
        self._store(values)

    def _store(self, values: Tensor) -> None:
        layer, name = self._layer()
        layer._rewrite(name, self._codes(), self.scale, values)
        note_source(self.scale, is_from_values=True)

    def _check_writable(self) -> None:
        """FSDP2 throws gathered codes away, and would leave their new scale with the old ones."""
        layer = self.owner and self.owner[0]()
        if layer is not None and layer._is_fully_sharded:
            fail("an FP8 weight cannot be changed while FSDP2 has it gathered: call reshard()")

    def _is_like(self, other: "WeightFacade") -> bool:
        """Whether both are whole, and the codes and scale of one can stand for the other's."""

        def outline(facade: WeightFacade) -> object:
            tensors = facade.stored, facade.scale
            return type(facade), facade.block, mapped(lambda t: (t.shape, t.dtype), tensors)

        return self.whole is None and other.whole is None and outline(self) == outline(other)

    @torch.no_grad()
    def _copy_codes(self, source: object) -> bool:
        """Copies FP8 codes as they are, and an FP8 weight with its scale. False for all else."""
        self._check_writable()
        if isinstance(source, WeightFacade) and self._is_like(source):
            self.stored.copy_(source.stored)
            if self.scale is not None and source.scale is not None:
                self.scale.copy_(source.scale)
        elif isinstance(source, Tensor) and source.dtype == self.stored.dtype:
            self.stored.copy_(source)
        else:
            return False
        note_source(self.scale, is_from_values=False)
        return True

    def _assign(self, data: Tensor) -> None:
        """As for any tensor, this takes new memory, and earlier views keep the old values."""
        self._check_writable()
        layer, name = self._layer()
        if self.whole is not None or data.shape != self.shape:
            fail(
                f"the data of an FP8 weight must be all of it, and keep its shape, got {data.shape}"
            )
        codes, scale, dtype = self.stored, self.scale, data.dtype
        if isinstance(data, WeightFacade) and self._is_like(data):
            codes, scale = data.stored, data.scale
        elif dtype == codes.dtype:
            codes, dtype = data, self.dtype
        elif dtype.is_floating_point and dtype.itemsize > 1:
            codes, scale = mapped(lambda t: t.detach().to(data.device, copy=True), (codes, scale))
            layer._rewrite(name, codes, scale, data.detach())
            note_source(scale, is_from_values=True)
        else:
            fail(f"the data of an FP8 weight must be float or {codes.dtype}, got {dtype}")
        self.stored.data = codes
        if self.scale is not None and scale is not None:
            self.scale.data = scale
        if getattr(self, PARAMETER_MARK, False):
            layer._float_dtype = dtype
        self.become(WeightFacade(self.stored, self.scale, self.block, dtype))

    # What Tensor does without an operator

    @property
    def requires_grad(self) -> bool:
        if self.is_kept:  # FSDP2 moves a parameter by swapping it for one that requires grad
            return self.stored.requires_grad
        with without_torch_function():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """The codes follow, so that a layer's backward pass raises and drops no gradient."""
        self.stored.requires_grad_(requires_grad)
        super().requires_grad_(requires_grad)
        return self

    def element_size(self) -> int:
        return self.stored.element_size()

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.stored.itemsize

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.stored.nbytes

    def data_ptr(self) -> int:
        """Tells weights apart, but is no address at which a kernel could take codes for floats."""
        return -self.stored.data_ptr()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False  # a write would not reach the layer
        return array

    def to_local(self) -> NoReturn:
        _refuse_sharded()

    full_tensor = to_local

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.whole is not None:
            return self.clone()
        stored, scale = copy.deepcopy((self.stored, self.scale), memo)
        clone = WeightFacade(stored, scale, self.block, self.dtype)
        setattr(clone, PARAMETER_MARK, isinstance(self, nn.Parameter))
        return clone.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"WeightFacade(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"stored as {self.stored.dtype})"
        )

    # With these two, a compiler traces the stored tensors in the facade's place.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block | None, torch.dtype, int]]:
        names = [name for name in ("stored", "scale", "whole") if vars(self)[name] is not None]
        return names, (self.block, self.dtype, self.offset)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], rest: tuple[Block | None, torch.dtype, int], *outline: object
    ) -> "WeightFacade":
        block, dtype, offset = rest
        return WeightFacade(
            inner["stored"], inner.get("scale"), block, dtype, inner.get("whole"), offset
        )


def _refuse_sharded() -> NoReturn:
    fail(
        "a sharded FP8 weight cannot be read or written as floats, or given to FSDP2, under tensor "
        f"parallelism; {USE_STATE_DICT}"
    )
