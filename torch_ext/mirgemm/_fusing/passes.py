"""The order of the rewrites. They heed only a fixed number of rows, so none adds a guard."""

import math

from torch.fx import Graph, Node

from mirgemm._fusing.calls import arguments_of, calls_of
from mirgemm._fusing.epilogues import fuse_activations, fuse_residuals
from mirgemm._fusing.nodes import aten, example, is_float, is_pointwise
from mirgemm._fusing.producers import fuse_quantization
from mirgemm._fusing.siblings import merge_siblings
from mirgemm._fusing.training import fuse_swiglu
from mirgemm._library import ops
from mirgemm._torch_private import is_mutating

# Up to here the operator adds a residual in a pass of its own, and Inductor in whatever reads it.
_UNFUSED_ROWS = 256
# Up to here a product would quantize x itself. That pays when it runs over and over, but among a
# model's other kernels it starts so slowly that a pass before it is faster.
_SELF_QUANTIZED_ROWS = 4


def fuse(graph: Graph, *, for_any_rows: bool = False) -> None:
    """With ``for_any_rows``, the sizes of the graph's example values say nothing of later calls."""
    if any(map(_pins_order, graph.nodes)):
        return
    fuse_swiglu(graph)
    # The rest is only for a graph that has a product with a float x, as a frozen layer's is.
    products = calls_of(graph, ops.fp8_mm.default)
    if not any(is_float(arguments_of(product)["x"]) for product in products):
        return
    fuse_activations(graph)
    merge_siblings(graph)

    def has_at_most(rows: int, node: Node) -> bool:
        sizes = example(node).shape[:-1]
        is_fixed = not for_any_rows and all(isinstance(size, int) for size in sizes)
        return is_fixed and math.prod(sizes) <= rows

    def is_free_for_inductor(total: Node) -> bool:
        return has_at_most(_UNFUSED_ROWS, total) and any(map(is_pointwise, total.users))

    # First, as a norm adds a residual no more slowly than an epilogue.
    fuse_quantization(graph, lambda x: has_at_most(_SELF_QUANTIZED_ROWS, x))
    fuse_residuals(graph, lambda total: not is_free_for_inductor(total))


def _pins_order(node: Node) -> bool:
    """The rewrites read values earlier or later than the graph did, and all on one stream."""
    if node.meta.get("custom", {}).get("stream"):
        return True
    # A functional graph ends with the copies that write to its inputs.
    return is_mutating(node.target) and node.target is not aten.copy_.default
