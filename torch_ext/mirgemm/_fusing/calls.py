"""Reads and writes a graph's calls of mirgemm's operators."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node, map_arg

from mirgemm._fusing.nodes import example, value_of
from mirgemm._library import Operator, named_arguments, ops
from mirgemm._torch_private import schema_of

Arguments: TypeAlias = dict[str, Any]

OPTIONS = [entry.name for entry in schema_of(ops.fp8_mm.default).arguments if entry.kwarg_only]


def calls_of(graph: Graph, *operators: Operator) -> list[Node]:
    return [node for node in graph.nodes if is_fusible(node, *operators)]


def is_fusible(node: object, *operators: Operator) -> bool:
    """Whoever asks for invariant bits gets the very call that they made."""
    if not isinstance(node, Node) or node.target not in operators:
        return False
    return str(node.kwargs.get("accum")) != "invariant"


def arguments_of(node: Node) -> Arguments:
    return named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]


def sharing_key(product: Node) -> object:
    """Products with equal keys can be one call: they differ only in their weights and biases."""
    call = arguments_of(product)
    options = tuple(str(call[name]) for name in OPTIONS)
    return value_of(call["x"]), call["x_scale"], example(call["w"]).dtype, options


def insert_call(before: Node, target: Operator, arguments: Mapping[str, Any]) -> Node:
    return insert(before, target, *_spelled(target, arguments))


def insert(
    before: Node,
    target: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, dict(kwargs or {}))
    with torch.no_grad():
        node.meta["val"] = target(*map_arg(node.args, example), **map_arg(node.kwargs, example))
    return node


def results_of(call: Node) -> list[Node]:
    before = call.next
    return [insert(before, operator.getitem, (call, i)) for i in range(len(call.meta["val"]))]


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unread([old])


def erase_unread(nodes: Iterable[Node]) -> None:
    """Also their inputs, if nothing else reads those. Readers are counted, so none may linger."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        if node.op == "call_function" and not node.users and not node.is_impure():
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)


def _spelled(target: Operator, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], Arguments]:
    """Keywords at their defaults are left out, as each costs time in every call."""
    defaults = named_arguments(target, (), {})
    given = {**defaults, **arguments}
    keywords = {entry.name for entry in schema_of(target).arguments if entry.kwarg_only}
    assert given.keys() == defaults.keys()
    return (
        tuple(value for name, value in given.items() if name not in keywords),
        {name: v for name, v in given.items() if name in keywords and v != defaults[name]},
    )
