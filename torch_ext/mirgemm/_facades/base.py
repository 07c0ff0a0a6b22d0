"""What the facades of weights and scales share, and how mirgemm's operators see through them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from typing_extensions import Self

from mirgemm._fakes.checks import fail
from mirgemm._library import Operator
from mirgemm._torch_private import (
    SCALED_PRODUCTS,
    forbid_address,
    make_wrapper,
    mark_constant,
    schema_of,
    untraced,
    without_torch_function,
)

USE_STATE_DICT = "for the FP8 codes and their scale as plain tensors, use layer.state_dict()"
_NO_MEMORY = (
    "an FP8 layer's weight and scale have no memory to share, as with another tensor's data: "
    f"weight.clone() gives the values, mirgemm.parallel shards a layer, and {USE_STATE_DICT}"
)

_T = TypeVar("_T")

_SET_DATA = inspect.getattr_static(Tensor, "data").__set__

# Each argument of an operator that takes FP8 codes, and the one that takes their scale.
_SCALE_ARGUMENTS = {"x": "x_scale", "w": "w_scale", "q": "scale"}


class Facade(Tensor):
    """A tensor that stands for a stored one, and decides what each operator gets in its place."""

    stored: Tensor
    # Whether a layer keeps this object as its parameter or buffer.
    is_kept = False

    @classmethod
    def _around(cls, stored: Tensor, dtype: torch.dtype, offset: int = 0) -> Self:
        # A layer keeps its facade, which autograd must be able to save once inference is over.
        with torch.inference_mode(False):
            facade = make_wrapper(
                cls, stored.shape, stored.stride(), offset, dtype=dtype, device=stored.device
            )
        forbid_address(facade, f"mirgemm: {_NO_MEMORY}")
        facade.stored = stored
        return facade

    def become(self, other: Self) -> None:
        """Stands for what another facade does, but stays the object that others hold."""
        with without_torch_function():
            _SET_DATA(self, other)
        vars(self).update(vars(other))

    def __setattr__(self, name: str, value: Any) -> None:
        # torch.utils.swap_tensors, by which FSDP2 and diffusers move a subclass, sets these two.
        if name == "__class__" and self.is_kept and value is not type(self):
            fail(f"an FP8 layer's weight or scale cannot be swapped with a {value.__name__}")
        if name == "__dict__" and self.is_kept:
            value = _with_data_of(vars(self), value)
        object.__setattr__(self, name, value)

    def _assign(self, data: Tensor) -> None:
        """What ``facade.data = data`` does."""
        raise NotImplementedError

    def _operand(self, is_paired: bool | None) -> Tensor:
        """What an operator of mirgemm's gets. `is_paired` is None where it takes no FP8 codes."""
        return self.stored

    def __dlpack__(self, **options: object) -> NoReturn:
        fail(_NO_MEMORY)

    def _read(self) -> Tensor:
        """A plain tensor of what it reads as."""
        return self.stored

    def _is_part(self) -> bool:
        """Whether the call that made it could as well have been made on the stored tensor."""
        return True

    def _part(self, stored: Tensor) -> "Facade":
        """The facade of what such a call makes of its stored tensor."""
        raise NotImplementedError

    @classmethod
    def _dispatch(cls, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # This is above autograd, so our derivatives too get the stored tensors.
        kwargs = kwargs or {}
        if names := _own_arguments(func):
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            operands = [_operand(name, given, names) for name in names[: len(args)]]
            keywords = {name: _operand(name, given, names) for name in kwargs}
            return func(*operands, *args[len(names) :], **keywords)
        if _sets_data(func) and isinstance(args[0], Facade):
            return args[0]._assign(args[1])
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            return _export(func, args, kwargs)
        with without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if str(func).startswith(SCALED_PRODUCTS):
            return func(*mapped(stored_of, args), **mapped(stored_of, kwargs))
        # In inference mode, operators such as `to` and `linear` arrive whole.
        result = func.decompose(*args, **kwargs)
        return cls._dispatch(func, args, kwargs) if result is NotImplemented else result


def stored_of(value: _T) -> _T:
    """The tensor that a facade stands for. Anything else is returned as it is."""
    return cast(_T, value.stored) if isinstance(value, Facade) else value


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies a function to each tensor among an operator's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, each) for each in value)
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found


def is_collective(operator: Operator) -> bool:
    """Whether it is one of torch.distributed's that fill their first argument."""
    return operator.namespace == "c10d" and operator.overloadpacket.__name__.endswith("_")


def written_by(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Tensor]:
    """The tensors that a call changes in place."""
    if (
        schema_of(operator).is_mutable
        and torch.compiler.is_exporting()
        and isinstance(args[0], Facade)
    ):
        fail("an FP8 layer's weight or scale cannot be changed in exported code")
    if torch.Tag.inplace_view in operator.tags and isinstance(args[0], Facade):
        fail(f"{operator} cannot change the shape or memory of an FP8 layer's weight or scale")
    if is_collective(operator):  # whose schema does not say so
        yield from tensors_in(args[0])
    for index, argument in enumerate(schema_of(operator).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))


def _with_data_of(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A facade's attributes after a swap. Its layer holds their tensors, so only data changes.

    `own`, which the other facade is about to get, is left with the old data.
    """

    def outline(attributes: dict[str, Any]) -> tuple[object, dict[str, object]]:
        tensors = {name: t for name, t in attributes.items() if isinstance(t, Tensor)}
        return attributes.get("block"), mapped(lambda t: (t.shape, t.dtype), tensors)

    if outline(own) != outline(other):
        fail("an FP8 layer's weight or scale can be swapped only with one of the same form")
    kept = own.copy()
    for name in outline(own)[1]:
        own[name], kept[name].data = own[name].detach(), other[name]
    own["is_kept"] = False
    return kept


def _export(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """torch.export records a call before __torch_dispatch__ gets it, so it needs plain tensors."""
    with untraced(), without_torch_function():
        preview = func(*args, **kwargs)
    # A plain tensor among the arguments may be written to, which has to be recorded.
    has_only_facades = all(isinstance(tensor, Facade) for tensor in tensors_in((args, kwargs)))
    if has_only_facades and (not tensors_in(preview) or any(preview is each for each in args)):
        return preview

    def call(choose: Callable[[Facade], Tensor]) -> Any:
        operands, keywords = mapped(
            lambda t: choose(t) if isinstance(t, Facade) else t, (args, kwargs)
        )
        return func(*operands, **keywords)

    if isinstance(preview, Facade) and isinstance(args[0], type(preview)) and preview._is_part():
        return args[0]._part(call(stored_of))
    return call(lambda facade: facade._read())


def _operand(name: str, given: Mapping[str, Any], names: Sequence[str]) -> Any:
    value, scale = given[name], _SCALE_ARGUMENTS.get(name)
    if not isinstance(value, Facade):
        return value
    return value._operand(given.get(scale) is not None if scale and scale in names else None)


@mark_constant
def _own_arguments(func: Any) -> tuple[str, ...]:
    """The names of an operator's arguments, if it is one of mirgemm's."""
    if not str(func).startswith("mirgemm."):
        return ()
    return tuple(each.name for each in schema_of(getattr(func, "default", func)).arguments)


@mark_constant
def _sets_data(func: Any) -> bool:
    return bool(func == _SET_DATA)
