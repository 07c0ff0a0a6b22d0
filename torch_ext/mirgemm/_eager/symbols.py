"""Stand-ins for a tensor and for ``torch``, which record ATen operators and can do nothing else.

A symbol has a dtype, but no values, shape or device, so no branch can depend on those. Whatever is
missing here raises, and the module then keeps its own forward.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.fx import Node
from torch.nn import functional

from mirgemm._fusing.calls import insert
from mirgemm._fusing.nodes import CAST, aten, example


class UntraceableError(Exception):
    pass


def require(condition: bool) -> None:
    if not condition:
        raise UntraceableError


def _refuse(*_: object) -> NoReturn:
    raise UntraceableError


def _method(target: Callable[..., Any], operands: int = 1) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", *others: object) -> "Symbol":
        require(1 + len(others) == operands)
        return self.record(target, self, *others)

    return method


class Symbol:
    def __init__(self, node: Node) -> None:
        self.node = node

    def record(self, target: Callable[..., Any], *args: object, **kwargs: object) -> "Symbol":
        nodes = tuple(arg.node if isinstance(arg, Symbol) else arg for arg in args)
        return Symbol(insert(self.node.graph.output_node(), target, nodes, kwargs))

    # Left out, these would have defaults that do not do what a tensor does.
    __bool__ = __eq__ = __ne__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse

    __add__ = __radd__ = add = _method(aten.add.Tensor, 2)
    __mul__ = __rmul__ = mul = _method(aten.mul.Tensor, 2)
    __sub__ = sub = _method(aten.sub.Tensor, 2)
    __truediv__ = div = _method(aten.div.Tensor, 2)
    __pow__ = pow = _method(aten.pow.Tensor_Scalar, 2)
    __neg__ = neg = _method(aten.neg.default)
    erf = _method(aten.erf.default)
    exp = _method(aten.exp.default)
    rsqrt = _method(aten.rsqrt.default)
    sigmoid = _method(aten.sigmoid.default)
    sqrt = _method(aten.sqrt.default)
    tanh = _method(aten.tanh.default)

    @property
    def dtype(self) -> torch.dtype:
        return example(self.node).dtype

    def to(self, dtype: torch.dtype) -> "Symbol":
        require(isinstance(dtype, torch.dtype))
        return self if dtype == self.dtype else self.record(CAST, self, dtype)

    def type_as(self, other: "Symbol") -> "Symbol":
        return self.to(other.dtype)

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    def square(self) -> "Symbol":
        return self.pow(2)

    # Only -1 names the same dimension for an input of any rank.

    def mean(self, dim: int, keepdim: bool) -> "Symbol":
        require(dim == -1 and keepdim)
        return self.record(aten.mean.dim, self, [-1], True)

    def chunk(self, chunks: int, dim: int) -> tuple["Symbol", ...]:
        width = example(self.node).shape[-1]
        require(dim == -1 and width % chunks == 0)
        step = width // chunks
        cuts = range(0, width, step)
        return tuple(self.record(aten.slice.Tensor, self, -1, cut, cut + step) for cut in cuts)


def _silu(input: Symbol, inplace: bool = False) -> Symbol:
    require(not inplace)
    return input.record(aten.silu.default, input)


def _gelu(input: Symbol, approximate: str = "none") -> Symbol:
    return input.record(aten.gelu.default, input, approximate=approximate)


def _dropout(input: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    require(not training or p == 0)
    return input


_FUNCTIONS = "add mul sub div pow neg erf exp rsqrt sigmoid sqrt tanh square mean chunk"
_FUNCTIONAL = SimpleNamespace(silu=_silu, gelu=_gelu, dropout=_dropout)
_NN = SimpleNamespace(functional=_FUNCTIONAL)
_TORCH = SimpleNamespace(
    nn=_NN,
    **{name: getattr(Symbol, name) for name in _FUNCTIONS.split()},
    **{name: getattr(torch, name) for name in ("float", "float32", "float16", "bfloat16")},
)
_MODULES = (torch, _TORCH), (torch.nn, _NN), (functional, _FUNCTIONAL)
_STAND_INS: list[tuple[object, object]] = [
    *_MODULES,
    *((getattr(real, name), own) for real, fake in _MODULES for name, own in vars(fake).items()),
    (math, math),
    (len, len),
]


def stand_in_for(value: object) -> object | None:
    """For one of the modules and functions that a traced forward may use."""
    if isinstance(value, functools.partial):
        function = stand_in_for(value.func)
        is_plain = not value.args and all(map(is_constant, value.keywords.values()))
        if not callable(function) or not is_plain:
            return None
        return functools.partial(function, **value.keywords)
    return next((own for real, own in _STAND_INS if real is value), None)


def is_constant(value: object) -> bool:
    return type(value) in (type(None), bool, int, float, str, torch.dtype)
