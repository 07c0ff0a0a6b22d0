"""All that a trace has assumed of a module. It refers to no module or tensor, only to names."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor, nn

from mirgemm._torch_private import CHILDREN, FORWARD_HOOKS

# Gives the trace's inputs after x, or None if a fact no longer holds or a hook has to run.
Check: TypeAlias = Callable[[nn.Module], tuple[Any, ...] | None]

_MISSING = object()


@dataclass
class Input:
    """A parameter or buffer."""

    table: str
    position: int  # among the trace's inputs
    # None if the trace only passes it on to a product, which checks it as it would have anyway.
    like: Tensor | None


@dataclass
class Facts:
    kind: type[nn.Module]
    methods: dict[str, object] = field(default_factory=dict)  # of its class
    attributes: dict[str, object] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # names that hold None, and their tables
    children: dict[str, "Facts"] = field(default_factory=dict)
    order: list[str] | None = None  # of all its children, if it was iterated over


def check_of(facts: Facts) -> Check:
    """Writes them as one expression. Walking them in each call would cost what fusing saves."""
    writer = _Writer()
    conditions = " and ".join(writer.conditions(facts, "module"))
    inputs = "".join(f"{name}, " for _, name in sorted(writer.inputs.items()))
    check: Check = eval(f"lambda module: ({inputs}) if {conditions} else None", writer.constants)
    return check


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, object] = {}
        self.inputs: dict[int, str] = {}
        self._variables = (f"variable_{number}" for number in itertools.count())

    def conditions(self, facts: Facts, source: str) -> Iterator[str]:
        """Attributes are read from ``__dict__``, as that is quicker than asking a module."""
        module, state = next(self._variables), next(self._variables)
        kind, missing = self._constant(facts.kind), self._constant(_MISSING)
        yield f"type({module} := {source}) is {kind}"
        yield f"not ({state} := {module}.__dict__)['training']"
        for hooks in FORWARD_HOOKS:
            yield f"not {state}[{hooks!r}]"
        for name, method in facts.methods.items():
            yield f"{name!r} not in {state} and {kind}.{name} is {self._constant(method)}"
        for name, value in facts.attributes.items():
            found, wanted = f"{state}.get({name!r}, {missing})", self._constant(value)
            yield f"({found} is {wanted} or {self._constant(_is_same)}({found}, {wanted}))"
        for name, table in facts.absent.items():
            yield f"{state}[{table!r}].get({name!r}, {missing}) is None"
        for name, each in facts.inputs.items():
            tensor = self.inputs[each.position] = next(self._variables)
            yield f"({tensor} := {state}[{each.table!r}].get({name!r})) is not None"
            if each.like is not None:
                yield f"type({tensor}) in {self._constant((nn.Parameter, Tensor))}"
                yield f"{tensor}.dtype is {self._constant(each.like.dtype)}"
                yield f"{tensor}.shape == {tuple(each.like.shape)}"
        children = f"{state}[{CHILDREN!r}]"
        if facts.order is not None:
            yield f"list({children}) == {self._constant(facts.order)}"
        for name, child in facts.children.items():
            yield from self.conditions(child, f"{children}.get({name!r})")

    def _constant(self, value: object) -> str:
        self.constants[name := f"constant_{len(self.constants)}"] = value
        return name


def _is_same(found: object, wanted: object) -> bool:
    return type(found) is type(wanted) and found == wanted
