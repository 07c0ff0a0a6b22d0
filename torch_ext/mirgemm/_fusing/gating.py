"""Finds a gated MLP's ``silu(gate) * up`` in a trace, and quantizes it in one kernel.

Its rows are too long for Inductor to hold, which would compute them twice: for amax, and to encode.
For groups Inductor's kernel can be as fast, but now and then it tunes one that is far slower.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mirgemm._fusing.nodes import CASTS, first_input, is_view, node_of
from mirgemm._fusing.quantization import Quantization, is_certain
from mirgemm._library import ops

aten = torch.ops.aten

# SiLU as an operator, and as PyTorch's releases decompose it.
_SILU = (
    (aten.silu.default, "x"),
    (aten.mul.Tensor, "x", (aten.sigmoid.default, "x")),
    (aten.div.Tensor, "x", (aten.add.Tensor, (aten.exp.default, (aten.neg.default, "x")), 1)),
)
_DEEPEST_SILU = 4


class Factors(NamedTuple):
    gate: Node
    up: Node

    def quantize(self, x: Tensor, quantization: Quantization) -> tuple[Tensor, Tensor]:
        """A trace keeps their nodes but not their tensors, so x, their product, stands in."""
        rule = quantization.block, quantization.pow2, quantization.amax_limit
        q, scale = ops._quantize_gated.default(x, x, *rule)
        result = node_of(q)
        assert result is not None
        call = first_input(result)
        call.args = *self, *call.args[len(self) :]
        return q, scale


def factors_of(x: Node) -> Factors | None:
    """If x is ``silu(gate) * up`` of two stored tensors, with no broadcast or promotion."""
    if x.target is not aten.mul.Tensor or len(x.all_input_nodes) != 2:
        return None
    for activated, up in (x.all_input_nodes, x.all_input_nodes[::-1]):
        gate = _input_of_silu(activated)
        if gate and all(_is_stored(node) and _is_like(node, x) for node in (gate, up)):
            return Factors(gate, up)
    return None


def _input_of_silu(node: Node) -> Node | None:
    result = _before_cast(node)
    if not result.all_input_nodes or _formula(result, first_input(result)) not in _SILU:
        return None
    variable = first_input(result)
    gate = _before_cast(variable) if variable.meta["val"].dtype == torch.float32 else variable
    return gate if _is_like(gate, node) else None


def _before_cast(node: Node) -> Node:
    return first_input(node) if node.target in CASTS else node


def _formula(node: Any, variable: Node, depth: int = _DEEPEST_SILU) -> object:
    if node is variable:
        return "x"
    if not isinstance(node, Node) or depth == 0:
        return node
    operands = *node.args, *node.kwargs.items()
    return node.target, *(_formula(operand, variable, depth - 1) for operand in operands)


def _is_stored(node: Node) -> bool:
    """Whether it is part of a product of ours. Anything else may take a kernel to store."""
    while node.target is operator.getitem or is_view(node):
        node = first_input(node)
    return node.target is ops.fp8_mm.default


def _is_like(node: Node, other: Node) -> bool:
    a, b = node.meta["val"], other.meta["val"]
    return (a.dtype, a.device, a.dim()) == (b.dtype, b.device, b.dim()) and all(
        is_certain(size == wanted) for size, wanted in zip(a.shape, b.shape, strict=True)
    )
