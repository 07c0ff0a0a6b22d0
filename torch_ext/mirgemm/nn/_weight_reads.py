"""Finds the submodules whose weights a module's forward pass reads for itself.

``nn.MultiheadAttention`` multiplies by ``self.out_proj.weight``, and T5 casts activations to
``self.wo.weight.dtype``. An FP8 weight would break both, and no list of such classes could be
complete, so their bytecode is searched. That needs no source file and runs nothing.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass
class _Uses:
    """What a forward pass does with attributes."""

    # The ``a.b`` of each ``x.a.b.<weight>``.
    paths: set[str] = field(default_factory=set)
    # Whether it reads the weight of a variable, an item or a call's result.
    has_unnamed_read: bool = False
    # Attributes that it calls on the spot.
    called: set[str] = field(default_factory=set)
    # The ``a`` and ``a.b`` of each ``x.a.b`` that it takes as a value.
    taken: set[str] = field(default_factory=set)


def weight_read(module: nn.Module, path: Sequence[str], weight: str) -> str | None:
    """Says how a module reads the weight of the layer at a path below it, if it does or may."""
    cls: type = type(module)
    uses = _uses(cls, weight)
    if _ends_in(path, uses.paths):
        return f"{cls.__name__} reads its {weight} directly"
    if uses.has_unnamed_read and _is_within_reach(module, path, uses):
        return f"{cls.__name__} may read its {weight} through a variable or an index"
    return None


def _ends_in(path: Sequence[str], endings: set[str]) -> bool:
    return any(".".join(path[start:]) in endings for start in range(len(path)))


def _is_within_reach(module: nn.Module, path: Sequence[str], uses: _Uses) -> bool:
    """Whether the forward pass could get hold of a layer, beyond calling it or a module above."""
    for depth, name in enumerate(path):
        # A child that is never named may come from getattr, children() or a plain list.
        is_unnamed_child = depth == 0 and name not in uses.called
        is_taken = _ends_in(path[: depth + 1], uses.taken)
        if not (isinstance(module, _CONTAINERS) or is_taken or is_unnamed_child):
            return False
        module = module.get_submodule(name)
    return True


@functools.lru_cache(maxsize=256)
def _uses(cls: type, weight: str) -> _Uses:
    """Searches ``forward``, the methods that it uses, and the functions in their own files."""
    uses = _Uses()
    pending, seen = list(_methods(cls, "forward")), set()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        for code in _with_nested(function.__code__):
            _search(code, weight, uses)
            for name in code.co_names:
                pending += _methods(cls, name)
                helper = _function_of(function.__globals__.get(name))
                if helper and helper.__globals__ is function.__globals__:
                    pending.append(helper)
    return uses


def _methods(cls: type, name: str) -> Iterator[FunctionType]:
    """A method or property, in every base class that ``super()`` may reach."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        function = _function_of(member.fget if isinstance(member, property) else member)
        if base is not nn.Module and function:
            yield function


def _function_of(member: object) -> FunctionType | None:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    function = inspect.unwrap(member) if callable(member) else None
    return function if isinstance(function, FunctionType) else None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _search(code: CodeType, weight: str, uses: _Uses) -> None:
    chain: list[str] = []
    is_on_self = False
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if _loads_to_call(instruction):
            uses.called.add(name)
            chain, is_on_self = [], False
        elif instruction.opname == "LOAD_ATTR":
            if name == weight and chain:
                uses.paths.add(".".join(chain))
            elif name == weight and not is_on_self:
                uses.has_unnamed_read = True
            chain.append(name)
            uses.taken.add(".".join(chain))
        elif instruction.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction can name two variables.
            chain, is_on_self = [], "self" in (name[-1:] if isinstance(name, tuple) else [name])


def _loads_to_call(instruction: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
    return instruction.opname == "LOAD_METHOD"
