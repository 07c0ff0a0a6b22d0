"""Gives products of one input, such as q, k and v, one launch."""

from collections import defaultdict

from torch.fx import Graph, Node

from mirgemm._fusing.calls import (
    arguments_of,
    calls_of,
    insert_call,
    replace,
    results_of,
    sharing_key,
)
from mirgemm._fusing.nodes import is_cast, is_view
from mirgemm._library import ops

_MOST_WEIGHTS = 3  # in one launch
_OWN = "w", "w_scale", "bias"


def merge_siblings(graph: Graph) -> None:
    groups: dict[object, list[list[Node]]] = defaultdict(list)
    for product in calls_of(graph, ops.fp8_mm.default):
        launches = groups[sharing_key(product)]
        last = launches[-1] if launches else []
        if 0 < len(last) < _MOST_WEIGHTS and _bring_weights(product, before=last[0]):
            last.append(product)
        else:
            launches.append([product])
    for launches in groups.values():
        for products in launches:
            if len(products) > 1:
                _merge(products)


def _merge(products: list[Node]) -> None:
    calls = [arguments_of(product) for product in products]
    lists = {name: [call[name] for call in calls] for name in _OWN}
    merged = insert_call(products[0], ops.fp8_multi_mm.default, calls[0] | lists)
    for product, result in zip(products, results_of(merged), strict=True):
        replace(product, result)


def _bring_weights(product: Node, before: Node) -> bool:
    """Moves up the views and casts that they come from, unless they need more than those."""
    call = arguments_of(product)
    late: set[Node] = set()
    pending = [call[name] for name in _OWN if call[name] is not None]
    while pending:
        if (node := pending.pop()) < before:
            continue
        if node.op != "get_attr" and not is_view(node) and not is_cast(node):
            return False
        late.add(node)
        pending += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)
    return True
