"""Has Inductor store the residual stream, where a norm of it is quantized.

Left alone, it stores every fourth sum, and each kernel of a norm adds up the others anew. A norm
that ends in groups is two kernels.
"""

import torch
from torch.fx import Node

from mirgemm._fusing.nodes import CASTS, first_input
from mirgemm._torch_private import STORE_HINT

aten = torch.ops.aten

_STATISTICS = (aten.mean.dim, aten.var_mean.correction)  # of RMSNorm and LayerNorm
_DEEPEST_NORM = 8


def store_residual(x: Node) -> None:
    """Marks the sums that x is a norm of. The mark is a hint, which no result depends on."""
    for statistic in _nearest_statistics(x):
        node = first_input(statistic)
        while node.target in (*CASTS, aten.pow.Tensor_Scalar):
            node = first_input(node)
        if node.target is aten.add.Tensor and len(node.all_input_nodes) == 2:
            node.meta[STORE_HINT] = True


def _nearest_statistics(x: Node) -> list[Node]:
    nodes = {x}
    for _ in range(_DEEPEST_NORM):
        nodes = {source for node in nodes for source in node.all_input_nodes}
        if found := [node for node in nodes if node.target in _STATISTICS]:
            return found
    return []
