"""The order of the rewrites. None asks how many rows there are, so none adds a guard."""

from torch.fx import Graph, Node

from mirgemm._fusing.calls import arguments_of, calls_of
from mirgemm._fusing.epilogues import fuse_activations, fuse_residuals
from mirgemm._fusing.nodes import aten, is_float
from mirgemm._fusing.producers import fuse_quantization
from mirgemm._fusing.siblings import merge_siblings
from mirgemm._library import ops
from mirgemm._torch_private import is_mutating


def fuse(graph: Graph) -> None:
    """Leaves a graph alone unless it has a product with a float x, as a layer's is."""
    products = calls_of(graph, ops.fp8_mm.default)
    if not any(is_float(arguments_of(product)["x"]) for product in products):
        return
    if any(map(_pins_order, graph.nodes)):
        return
    fuse_activations(graph)
    merge_siblings(graph)
    fuse_quantization(graph)  # first, as a norm adds a residual more cheaply than an epilogue
    fuse_residuals(graph)


def _pins_order(node: Node) -> bool:
    """The rewrites read values earlier or later than the graph did, and all on one stream."""
    if node.meta.get("custom", {}).get("stream"):
        return True
    # A functional graph ends with the copies that write to its inputs.
    return is_mutating(node.target) and node.target is not aten.copy_.default
