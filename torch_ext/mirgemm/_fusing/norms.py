"""Recognises an RMSNorm or a LayerNorm over the last dimension, with its weight and bias."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from mirgemm._fusing.nodes import (
    ADD,
    DIV,
    MUL,
    SUB,
    are_equal,
    aten,
    before_casts,
    either_way,
    example,
    first_input,
    is_call,
    is_cast,
    is_float,
    is_last_dim,
)


class Norm(NamedTuple):
    """Fields are named for the arguments of ``norm_quantize``."""

    x: Node
    norm: str
    eps: float
    weight: Node | None = None
    weight_offset: float = 0.0
    bias: Node | None = None


def norm_of(result: Node) -> Norm | None:
    result = before_casts(result)
    for scaled, bias in either_way(result, ADD):
        if (norm := _weighted(scaled)) and _is_affine(bias := before_casts(bias), norm.x):
            return norm._replace(bias=bias)
    return _weighted(result)


def _weighted(result: Any) -> Norm | None:
    result = before_casts(result)
    for normalized, factor in either_way(result, MUL):
        if norm := _normalized(normalized):
            weight, offset = _plus_constant(factor) or (before_casts(factor), 0.0)
            if _is_affine(weight, norm.x):
                return norm._replace(weight=weight, weight_offset=offset)
    return _normalized(result)


def _is_affine(node: Any, x: Node) -> bool:
    """Whether it has one row, or one for each sample of a ``[B, T, K]``."""
    if not is_float(node) or example(node).device != example(x).device:
        return False
    shape, (*rows, k) = example(node).shape, example(x).shape
    return are_equal(shape, [k]) or (len(rows) == 2 and are_equal(shape, [rows[0], 1, k]))


def _normalized(result: Any) -> Norm | None:
    for deviation, inverse in either_way(result := before_casts(result), MUL):
        inverse = before_casts(inverse)
        if is_call(inverse, aten.rsqrt.default) or _is_power(inverse, -0.5):
            return _over_root(deviation, first_input(inverse))
    if is_call(result, *DIV) and is_call(root := before_casts(result.args[1]), aten.sqrt.default):
        return _over_root(result.args[0], first_input(root))
    return None


def _over_root(deviation: Any, radicand: Node) -> Norm | None:
    variance, eps = _plus_constant(radicand) or (None, 0.0)
    if variance is None or eps <= 0 or not is_float(deviation):
        return None
    x = _centered(deviation)
    if squared := _square_root_of(_averaged(variance)):
        if x is not None and x is _centered(squared):
            return Norm(x, "layer", eps)
        if _narrowest(deviation) is _narrowest(squared):
            return Norm(_narrowest(deviation), "rms", eps)
    return Norm(x, "layer", eps) if x is not None and x is _statistic_of(variance, 0) else None


def _centered(node: Node) -> Node | None:
    """The x of ``x - mean(x)``."""
    if not is_call(node := before_casts(node), *SUB) or not all(map(is_float, node.args)):
        return None
    x, mean = _narrowest(node.args[0]), before_casts(node.args[1])
    return x if x in (_averaged(mean), _statistic_of(mean, 1)) else None


def _averaged(node: Node) -> Node | None:
    if not is_call(node, aten.mean.dim) or len(node.args) != 3:
        return None
    x, dims, keeps_dim = node.args
    return _narrowest(x) if keeps_dim and _is_only_last(dims, node) and is_float(x) else None


def _statistic_of(node: Node, index: int) -> Node | None:
    """The x of ``var_mean(x)[index]``, where the variance is the population's."""
    if node.target is not operator.getitem or node.args[1] != index:
        return None
    call = first_input(node)
    if call.target is not aten.var_mean.correction or len(call.args) != 2:
        return None
    is_plain = call.kwargs == {"correction": 0, "keepdim": True} and is_float(call.args[0])
    return _narrowest(call.args[0]) if is_plain and _is_only_last(call.args[1], node) else None


def _is_only_last(dims: Any, node: Node) -> bool:
    return dims is not None and len(dims) == 1 and is_last_dim(dims[0], node)


def _square_root_of(node: Any) -> Node | None:
    node = before_casts(node)
    if _is_power(node, 2) or (is_call(node, *MUL) and node.args[0] is node.args[1]):
        return first_input(node)
    return None


def _is_power(node: Any, exponent: float) -> bool:
    return is_call(node, aten.pow.Tensor_Scalar) and node.args[1] == exponent


def _plus_constant(node: Any) -> tuple[Node, float] | None:
    for term, constant in either_way(before_casts(node), ADD):
        if isinstance(constant, int | float) and is_float(term):
            return before_casts(term), float(constant)
    return None


def _narrowest(node: Any) -> Node:
    """The same values before they were widened, which is how memory holds them."""
    while is_cast(node) and example(node).itemsize > example(first_input(node)).itemsize:
        node = first_input(node)
    assert isinstance(node, Node)
    return node
