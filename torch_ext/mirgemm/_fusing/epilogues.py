"""Moves an activation, a gate or a residual sum into the product whose result it reads."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from mirgemm._fusing.activations import Activation, activation_of
from mirgemm._fusing.calls import (
    Arguments,
    arguments_of,
    insert_call,
    is_fusible,
    replace,
    sharing_key,
)
from mirgemm._fusing.nodes import (
    ADD,
    aten,
    either_way,
    example,
    first_input,
    is_contiguous,
    is_last_dim,
    is_like,
    is_stored,
)
from mirgemm._library import ops


def fuse_activations(graph: Graph) -> None:
    # From the end, so that a gated activation is met before the activation that is part of it.
    for result in reversed(graph.nodes):
        found = activation_of(result)
        if found is None or not all(is_like(node, result) for node in found.inputs):
            continue
        # What something else reads, as a backward pass does, has to be stored.
        inner = {*found.inputs, *found.steps} - {result}
        is_private = all(node.users.keys() <= found.steps for node in inner)
        if is_private and is_contiguous(result) and (call := _products_of(found)):
            call["activation"] = found.name
            replace(result, insert_call(result, ops.fp8_fused_mm.default, call))


def fuse_residuals(graph: Graph, is_wanted: Callable[[Node], bool]) -> None:
    """Only the sums that ``is_wanted`` accepts."""
    for total in graph.nodes:
        for product, residual in either_way(total, ADD):
            if _can_add(product, residual, total) and is_wanted(total):
                call = arguments_of(product) | {"residual": residual}
                replace(total, insert_call(total, ops.fp8_fused_mm.default, call))
                break


def _can_add(product: Any, residual: Any, total: Node) -> bool:
    if not is_fusible(product, ops.fp8_mm.default, ops.fp8_fused_mm.default):
        return False
    if product is residual or len(product.users) > 1 or arguments_of(product).get("residual"):
        return False
    are_alike = is_like(product, total) and is_like(residual, total)
    return are_alike and is_contiguous(total) and is_stored(residual)


def _products_of(found: Activation) -> Arguments | None:
    """The arguments of the one call that computes both gate and up."""
    gate, up = found.gate, found.up
    if all(is_fusible(node, ops.fp8_mm.default) for node in found.inputs):
        if up is None:
            return arguments_of(gate)
        if sharing_key(gate) != sharing_key(up):
            return None
        second = arguments_of(up)
        names = {"up": "w", "up_scale": "w_scale", "up_bias": "bias"}
        return arguments_of(gate) | {name: second[own] for name, own in names.items()}
    if up is not None and (merged := _whole_of(gate, up)):
        return arguments_of(merged) | {"merged": True}
    return None


def _whole_of(gate: Node, up: Node) -> Node | None:
    """The product whose first and second half these are, if nothing else reads it."""
    first, second = _columns_of(gate), _columns_of(up)
    if first is None or second is None or not is_fusible(whole := first[0], ops.fp8_mm.default):
        return None
    width = example(whole).shape[-1]
    if not isinstance(width, int) or width % 2:
        return None
    are_halves = (first, second) == ((whole, range(width // 2)), (whole, range(width // 2, width)))
    readers = {
        reader
        for user in whole.users
        for reader in ([user] if user.target is aten.slice.Tensor else user.users or [user])
    }
    return whole if are_halves and readers == {gate, up} else None


def _columns_of(part: Node) -> tuple[Node, range] | None:
    """What a node is a slice of along the last dimension, and where it lies there."""
    cut = first_input(part) if part.target is operator.getitem else part
    if cut.target not in (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default):
        return None
    whole, call = first_input(cut), arguments_of(cut)
    width = example(whole).shape[-1]
    if len(cut.all_input_nodes) > 1 or not isinstance(width, int):
        return None
    if not is_last_dim(call["dim"], whole):
        return None
    if cut is part:
        return whole, range(width)[call["start"] : call["end"] : call["step"]]
    index: Any = part.args[1]
    start = sum(piece.shape[-1] for piece in cut.meta["val"][:index])
    return whole, range(start, start + example(part).shape[-1])
