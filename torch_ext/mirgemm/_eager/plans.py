"""Turns a module's trace into a function of few launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from mirgemm._eager.facts import Facts
from mirgemm._eager.tracing import trace
from mirgemm._fusing.calls import insert, replace
from mirgemm._fusing.nodes import is_like
from mirgemm._fusing.norms import norm_of
from mirgemm._fusing.passes import fuse


class Plan(NamedTuple):
    """For inputs of one dtype and width."""

    facts: Facts
    input_count: int
    function: Callable[..., Tensor]

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """Gives None, and has done nothing, unless the module is as it was traced."""
        inputs: list[Any] = [x] * self.input_count
        return self.function(*inputs) if self.facts.gather(module, inputs) else None


def plan_for(module: nn.Module, dtype: torch.dtype, width: int) -> Plan | None:
    """None if the module cannot be traced, or has nothing to fuse."""
    try:
        graph, facts = trace(module, dtype, width)
    except Exception:  # it ran the module's own code, on stand-ins that lack most things
        return None
    before = list(graph.nodes)
    fuse(graph)
    _fuse_rms_norms(graph)
    if list(graph.nodes) == before:
        return None
    function = GraphModule(nn.Module(), graph).forward
    return Plan(facts, len(graph.find_nodes(op="placeholder")), function)


def _fuse_rms_norms(graph: Graph) -> None:
    """Those whose result has to be float. PyTorch has one kernel for their eight or so."""
    for result in reversed(graph.nodes):
        norm = norm_of(result)
        if norm and norm.norm == "rms" and norm.bias is None and is_like(norm.x, result):
            arguments = norm.x, norm.weight, norm.weight_offset, norm.eps
            replace(result, insert(result, _rms_norm, arguments))


def _rms_norm(x: Tensor, weight: Tensor | None, offset: float, eps: float) -> Tensor:
    if weight is None or (weight.dtype == x.dtype and not offset):
        return torch.rms_norm(x, x.shape[-1:], weight, eps)
    # In 16 bits, adding the offset would round away most of a small weight.
    return torch.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, eps).to(x.dtype)
