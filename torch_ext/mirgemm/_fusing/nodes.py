"""Reads a functional graph of ATen operators, whose nodes hold examples of their values."""

import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._sizes import is_certain

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
ADD = aten.add.Tensor, aten.add.Scalar
MUL = aten.mul.Tensor, aten.mul.Scalar
DIV = aten.div.Tensor, aten.div.Scalar
SUB = aten.sub.Tensor, aten.sub.Scalar


def example(node: Node) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def is_float(node: object) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.dtype in FLOAT_TYPES


def is_call(node: object, *targets: object) -> bool:
    """Keywords, such as the ``alpha`` of a sum, would change what these compute."""
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def either_way(node: object, targets: Iterable[object]) -> Iterator[tuple[Any, Any]]:
    """The operands in both orders, if the node calls one of these commutative operators."""
    if isinstance(node, Node) and is_call(node, *targets) and len(node.args) == 2:
        left, right = node.args
        yield left, right
        yield right, left


def is_cast(node: object) -> bool:
    """Between float types, or a copy. Like Inductor, the rewrites may skip such a rounding."""
    if not isinstance(node, Node) or node.target not in (CAST, aten.clone.default):
        return False
    return is_float(node) and is_float(first_input(node))


def before_casts(node: Any) -> Any:
    while is_cast(node):
        node = first_input(node)
    return node


def is_view(node: Node) -> bool:
    is_reshape = node.target is aten.reshape.default
    return is_reshape or node.target is operator.getitem or getattr(node.target, "is_view", False)


def before_views(node: Node) -> Node:
    while is_view(node):
        node = first_input(node)
    return node


def value_of(node: Node) -> object:
    """Equates the casts and views that each layer makes of x, under autocast or when sharded."""
    if not is_cast(node) and not is_view(node):
        return node
    return node.target, value_of(first_input(node)), node.args[1:], node.kwargs


def is_pointwise(node: Node) -> bool:
    """Inductor computes such a value within a neighbour's kernel."""
    return is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_stored(node: Node) -> bool:
    """Whether a value is likely in memory anyway. If not, passing it on may take another kernel."""
    node = before_views(node)
    return not is_pointwise(node) or len(node.users) > 1


def are_equal(sizes: Collection[Any], others: Collection[Any]) -> bool:
    return len(sizes) == len(others) and all(
        is_certain(size == other) for size, other in zip(sizes, others, strict=True)
    )


def is_like(node: Any, other: Node) -> bool:
    """Whether both are float tensors of one dtype, device and shape."""
    if not is_float(node):
        return False
    a, b = example(node), example(other)
    return (a.dtype, a.device) == (b.dtype, b.device) and are_equal(a.shape, b.shape)


def is_contiguous(node: Node) -> bool:
    """As the fused operators' results are. ``Tensor.is_contiguous`` could add a guard."""
    value, step = example(node), 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1], strict=True):
        if not is_certain(size == 1) and not is_certain(stride == step):
            return False
        step *= size
    return True


def is_last_dim(dim: object, node: Node) -> bool:
    return dim in (-1, example(node).dim() - 1)


def is_read_only_by(node: Node, readers: Collection[Node]) -> bool:
    """Directly, or through casts."""
    return all(
        user in readers or (is_cast(user) and is_read_only_by(user, readers)) for user in node.users
    )
