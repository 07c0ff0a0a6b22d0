"""Reads and writes the calls in a graph, whose nodes hold examples of their values."""

import inspect
import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from mirgemm import fp8_fused_mm, fp8_fused_mm_quantize, fp8_mm, norm_quantize, quantize

_RESHAPES = torch.ops.aten.reshape.default, torch.ops.aten.view.default
_SIGNATURES = {
    wrapper.__name__: inspect.signature(wrapper)
    for wrapper in (fp8_mm, fp8_fused_mm, fp8_fused_mm_quantize, norm_quantize, quantize)
}


def calls_of(graph: Graph, *targets: object) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def arguments_of(node: Node) -> dict[str, Any]:
    """All of them, by name."""
    assert node.graph.owning_module is not None
    call = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True)
    assert call is not None
    return dict(call.kwargs)


def is_like(node: object, other: Node) -> bool:
    """Whether both have one dtype and shape, for any number of tokens. Asking adds no guard."""
    if not isinstance(node, Node) or not isinstance(value := node.meta["val"], torch.Tensor):
        return False
    model = other.meta["val"]
    return value.dtype == model.dtype and statically_known_true(sym_eq(value.shape, model.shape))


def keeps_rows(node: Node) -> bool:
    """Whether it is a reshape of the leading dimensions only, as around transformers' layers."""
    if node.target not in _RESHAPES:
        return False
    before, after = (each.meta["val"].shape[-1:] for each in (node.all_input_nodes[0], node))
    return all(isinstance(width, int) for width in (*before, *after)) and before == after


def reshaped_as(reshape: Node, x: Node) -> Node:
    """Does to the rows of `x`, whatever their width, what `reshape` does to its input's."""
    sizes: Any = reshape.args[1]
    args = x, [*sizes[:-1], x.meta["val"].shape[-1]]
    with reshape.graph.inserting_before(reshape):
        return _with_example(reshape.graph.call_function(_RESHAPES[0], args))


def insert_call(before: Node, target: Any, arguments: dict[str, Any]) -> Node:
    """Calls one of our operators. Keywords at their defaults are left out, as each costs time."""
    signature = _SIGNATURES[target.overloadpacket.__name__]
    call = signature.bind(**arguments)
    call.apply_defaults()
    kwargs = {k: v for k, v in call.kwargs.items() if v != signature.parameters[k].default}
    with before.graph.inserting_before(before):
        return _with_example(before.graph.call_function(target, call.args, kwargs))


def result_of(call: Node, index: int) -> Node:
    with call.graph.inserting_after(call):
        return _with_example(call.graph.call_function(operator.getitem, (call, index)))


def replace(old: Node, new: Node) -> None:
    """Also erases what only the old node read, which would otherwise still count as a reader."""
    old.replace_all_uses_with(new)
    unread = {old}
    while unread:
        unread.remove(node := max(unread))
        if node.op == "call_function" and not node.users and not node.is_impure():
            unread.update(node.all_input_nodes)
            node.graph.erase_node(node)


def _with_example(node: Node) -> Node:
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), lambda it: it.meta["val"])
    node.meta["val"] = node.target(*args, **kwargs)
    return node
