"""Has Inductor store a rotary embedding's sines and cosines.

It would compute them anew for each head of each layer. The passes between a layer's products would
then be bound by that arithmetic, and not by memory.
"""

from torch import SymInt
from torch.fx import Graph, Node

from mirgemm._fusing.calls import insert
from mirgemm._fusing.nodes import (
    MUL,
    aten,
    before_views,
    either_way,
    example,
    first_input,
    is_contiguous,
    is_float,
    is_pointwise,
)
from mirgemm._library import Operator
from mirgemm._sizes import is_certain


def store_tables(graph: Graph) -> None:
    tables = {
        before_views(factor): None
        for product in graph.nodes
        for factor, _ in either_way(product, MUL)
        if is_float(factor) and not is_certain(example(factor).numel() == example(product).numel())
    }
    for table in tables:
        if is_float(table) and _is_sinusoid(table) and is_contiguous(table):
            _store(table)


def _is_sinusoid(node: Node) -> bool:
    """Whether a value is a sine or cosine, but for casts and constant factors.

    No view may come in between. Inductor drops idle casts later, and PyTorch 2.11's ``as_strided``
    would then lose that view's offset.
    """
    while node.target not in (aten.sin.default, aten.cos.default):
        if not is_pointwise(node) or len(node.all_input_nodes) != 1:
            return False
        node = first_input(node)
    return True


def _store(table: Node) -> None:
    """``as_strided`` takes memory, and not a formula."""
    readers, before, value = set(table.users), table.next, example(table)

    def spelled(numbers: tuple[int | SymInt, ...], query: Operator) -> list[int | Node]:
        return [
            number if isinstance(number, int) else insert(before, query, (table, dim))
            for dim, number in enumerate(numbers)
        ]

    layout = spelled(value.shape, aten.sym_size.int), spelled(value.stride(), aten.sym_stride.int)
    stored = insert(before, aten.as_strided.default, (table, *layout))
    table.replace_all_uses_with(stored, readers.__contains__)
