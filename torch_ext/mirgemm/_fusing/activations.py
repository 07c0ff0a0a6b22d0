"""Recognises ``activation(gate)`` and ``activation(gate) * up``, however they are spelled.
The same goes for the gate's gradient in a SwiGLU.

A node's arithmetic is multiplied out into a polynomial, in which a function such as tanh is one
more variable. Spellings that differ only in the order of their operations then compare equal.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from mirgemm._fusing.nodes import ADD, DIV, MUL, SUB, aten, first_input, is_cast, is_float

_MOST_STEPS = 24
_MOST_TERMS = 16


class Polynomial:
    def __init__(self, terms: Mapping[tuple[str, ...], float]) -> None:
        """Takes the coefficient of each sorted product of variables."""
        self.terms = terms
        if len(terms) > _MOST_TERMS:
            self.terms = {("unknown",): 1.0}

    @classmethod
    def of(cls, value: "Polynomial | float | str") -> "Polynomial":
        if isinstance(value, Polynomial):
            return value
        return cls({(value,): 1.0} if isinstance(value, str) else {(): value})

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        terms = dict(self.terms)
        for variables, coefficient in Polynomial.of(other).terms.items():
            terms[variables] = terms.get(variables, 0.0) + coefficient
        return Polynomial(terms)

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        total = Polynomial({})
        for a, b in itertools.product(self.terms.items(), Polynomial.of(other).terms.items()):
            total += Polynomial({tuple(sorted(a[0] + b[0])): a[1] * b[1]})
        return total

    def __str__(self) -> str:
        # Models write constants such as sqrt(2 / pi) to various lengths.
        return " + ".join(f"{c:.6g} {' '.join(names)}" for names, c in sorted(self.terms.items()))

    def inside(self, function: str) -> "Polynomial":
        return Polynomial.of(f"{function}({self})")

    def inverse(self) -> "Polynomial":
        constant = self.terms.get(()) if len(self.terms) == 1 else None
        return Polynomial.of(1 / constant) if constant else self.inside("inverse")

    def power(self, exponent: "Polynomial") -> "Polynomial":
        whole = {"2 ": self * self, "3 ": self * self * self}
        return whole.get(str(exponent), Polynomial.of("unknown"))


def _sigmoid(x: Polynomial) -> Polynomial:
    return ((x * -1).inside("exp") + 1).inverse()


def _silu(x: Polynomial) -> Polynomial:
    return x * _sigmoid(x)


def _gelu(x: Polynomial, approximate: str = "none") -> Polynomial:
    if approximate == "tanh":
        step = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).inside("tanh")
    else:
        step = (x * math.sqrt(0.5)).inside("erf")
    return x * 0.5 * (step + 1)


_STEPS: dict[object, Callable[..., Polynomial]] = {
    **dict.fromkeys(ADD, lambda a, b: a + b),
    **dict.fromkeys(SUB, lambda a, b: a + b * -1),
    **dict.fromkeys(MUL, lambda a, b: a * b),
    **dict.fromkeys(DIV, lambda a, b: a * b.inverse()),
    aten.neg.default: lambda x: x * -1,
    aten.pow.Tensor_Scalar: Polynomial.power,
    aten.reciprocal.default: Polynomial.inverse,
    aten.exp.default: lambda x: x.inside("exp"),
    aten.erf.default: lambda x: x.inside("erf"),
    aten.tanh.default: lambda x: x.inside("tanh"),
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: _silu,
    aten.gelu.default: _gelu,
}

_GATE, _UP = Polynomial.of("gate"), Polynomial.of("up")
_KNOWN = {
    str(activated * factor): name
    for name, activated in {
        "silu": _silu(_GATE),
        "gelu": _gelu(_GATE),
        "gelu_tanh": _gelu(_GATE, "tanh"),
    }.items()
    for factor in (Polynomial.of(1.0), _UP)
}

_SILU_SLOPE = _sigmoid(_GATE) * (_GATE * (_sigmoid(_GATE) * -1 + 1) + 1)
_FACTORS = _UP, Polynomial.of("grad")
_GATE_GRADIENT = str(_SILU_SLOPE * _FACTORS[0] * _FACTORS[1])


class Activation(NamedTuple):
    name: str
    gate: Node
    up: Node | None
    steps: set[Node]  # all that lie between those two and the result, and the result

    @property
    def inputs(self) -> list[Node]:
        return [self.gate] if self.up is None else [self.gate, self.up]


class GateGradient(NamedTuple):
    gate: Node
    factors: list[Node]  # up and the incoming gradient, in either order


def activation_of(result: Node) -> Activation | None:
    """Goes back as far as the arithmetic does. The caller must see to shapes and dtypes."""
    for formula, (gate, *up), steps in _formulas(result, most_inputs=2):
        if name := _KNOWN.get(formula):
            return Activation(name, gate, up[0] if up else None, steps)
    return None


def gate_gradient_of(result: Node) -> GateGradient | None:
    """As ``activation_of``."""
    for formula, (gate, *factors), _ in _formulas(result, most_inputs=3):
        if formula == _GATE_GRADIENT:
            return GateGradient(gate, factors)
    return None


def _formulas(result: Node, most_inputs: int) -> Iterator[tuple[str, Sequence[Node], set[Node]]]:
    """For each order of its inputs, of which the first is the gate. The steps come with it."""
    steps: set[Node] = set()
    inputs: set[Node] = set()
    pending = [result]
    while pending:
        if not _is_step(node := pending.pop()):
            inputs.add(node)
        elif node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
        if len(steps) > _MOST_STEPS or len(inputs) > most_inputs:
            return

    for order in itertools.permutations(inputs):
        values = dict(zip(order, (_GATE, *_FACTORS), strict=False))
        for step in sorted(steps):
            values[step] = _evaluate(step, values)
        yield str(values[result]), order, steps


def _is_step(node: Node) -> bool:
    if is_cast(node):
        return True
    has_plain_operands = all(isinstance(operand, Node | int | float) for operand in node.args)
    has_plain_keywords = node.kwargs.keys() <= {"approximate"}
    return node.target in _STEPS and is_float(node) and has_plain_operands and has_plain_keywords


def _evaluate(step: Node, values: Mapping[Node, Polynomial]) -> Polynomial:
    def value(operand: Any) -> Polynomial:
        return values[operand] if isinstance(operand, Node) else Polynomial.of(operand)

    if is_cast(step):
        return values[first_input(step)]
    return _STEPS[step.target](*map(value, step.args), **step.kwargs)
