"""Finds the submodules whose weights a module's forward pass reads for itself.

``nn.MultiheadAttention`` multiplies by ``self.out_proj.weight``, and T5 casts activations to
``self.wo.weight.dtype``. An FP8 weight would break both, and no list of such classes could be
complete, so their bytecode is searched. That needs no source file and runs nothing.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn


@functools.lru_cache(maxsize=256)
def weight_reads(cls: type, weight: str) -> frozenset[str]:
    """The ``a.b`` of each ``x.a.b.<weight>`` in ``forward`` and the methods that it uses."""
    paths: set[str] = set()
    pending, seen = ["forward"], {"forward"}
    while pending:
        for code in _definitions(cls, pending.pop()):
            paths.update(_paths_to(weight, code))
            pending += set(code.co_names) - seen
            seen.update(code.co_names)
    return frozenset(paths)


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """The code of a method or property, in every base class that ``super()`` may reach."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if base is not nn.Module and callable(function):
            code = getattr(inspect.unwrap(function), "__code__", None)
            if isinstance(code, CodeType):
                yield from _with_nested(code)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _paths_to(weight: str, code: CodeType) -> Iterator[str]:
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_ATTR":
            if instruction.argval == weight and chain:
                yield ".".join(chain)
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
