"""Loads the compiled library, which registers the operators with PyTorch."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from mirgemm import _torch_private

Operator: TypeAlias = _torch_private.Operator

_LIBRARY = Path(__file__).with_name("_C.abi3.so")
_OLDEST_TORCH = (2, 11)
_SEQUENCES = list, tuple


def _load() -> None:
    # An older PyTorch would otherwise fail in the dynamic linker, naming only a missing symbol.
    # Two components are compared so that a pre-release of the oldest version passes.
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(f"mirgemm needs PyTorch {oldest} or later, but found {torch.__version__}")
    if not _LIBRARY.is_file():
        raise ImportError(
            f"mirgemm is not built: {_LIBRARY} is missing. "
            "Run `make build` or `pip install .` in the source tree."
        )
    torch.ops.load_library(str(_LIBRARY))


_load()
ops = torch.ops.mirgemm
# Holds what Python adds to the namespace, for as long as it lives.
library = torch.library.Library("mirgemm", "FRAGMENT")


def tensor_operators() -> dict[str, Operator]:
    """The operators defined so far that return tensors, private ones too, by name."""
    found = {}
    for qualified in sorted(_torch_private.operator_names()):
        namespace, _, name = qualified.partition("::")
        if namespace == "mirgemm":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(ops, packet), overload or "default")
            results = _torch_private.schema_of(operator).returns
            if any("Tensor" in str(result.type) for result in results):
                found[name] = operator
    return found


@functools.cache
def _defaults(operator: Operator) -> dict[str, Any]:
    parameters = _torch_private.schema_of(operator).arguments
    return {parameter.name: parameter.default_value for parameter in parameters}


def named_arguments(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """All arguments of a call in schema order. The dispatcher omits those at their defaults."""
    defaults = _defaults(operator)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def tensor_lists(operator: Operator) -> tuple[str, ...]:
    """The parameters that are lists of tensors. Element i of each belongs to result i."""
    types = {entry.name: str(entry.type) for entry in _torch_private.schema_of(operator).arguments}
    return tuple(name for name, kind in types.items() if "List" in kind and "Tensor" in kind)


def flat_values(values: Iterable[object]) -> list[object]:
    """The values, with each list replaced by its elements."""
    flat: list[object] = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            flat += value
        else:
            flat.append(value)
    return flat


def flatten(operator: Operator, call: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each element of a list of tensors a name of its own, such as ``w[0]``."""
    flat: dict[str, Any] = {}
    for name, value in call.items():
        if name in tensor_lists(operator):
            flat |= {f"{name}[{index}]": element for index, element in enumerate(value)}
        else:
            flat[name] = value
    return flat


def parameter_of(flat_name: str) -> tuple[str, int | None]:
    """The parameter that a name from ``flatten`` belongs to, and its index in that list."""
    name, _, index = flat_name.partition("[")
    return name, int(index[:-1]) if index else None


def unflatten(operator: Operator, flat: Mapping[str, Any]) -> dict[str, Any]:
    call: dict[str, Any] = {name: [] for name in tensor_lists(operator)}
    for flat_name, value in flat.items():
        name, index = parameter_of(flat_name)
        call[name] = value if index is None else [*call[name], value]
    return call
