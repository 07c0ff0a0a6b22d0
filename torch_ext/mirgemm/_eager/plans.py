"""Turns a module's trace into a function of few launches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from mirgemm._eager.facts import Check, check_of
from mirgemm._eager.tracing import trace
from mirgemm._fusing.calls import insert, replace
from mirgemm._fusing.nodes import example, is_like
from mirgemm._fusing.norms import Norm, norm_of
from mirgemm._fusing.passes import fuse


class Plan(NamedTuple):
    """For inputs of one dtype and width."""

    check: Check
    function: Callable[..., Tensor]  # of x, and of the tensors that the check gives


def plan_for(module: nn.Module, dtype: torch.dtype, width: int) -> Plan | None:
    """None if the module cannot be traced, or has nothing to fuse."""
    try:
        graph, facts = trace(module, dtype, width)
    except Exception:  # it ran the module's own code, on stand-ins that lack most things
        return None
    before = list(graph.nodes)
    fuse(graph, for_any_rows=True)
    _fuse_rms_norms(graph)
    if list(graph.nodes) == before:
        return None
    return Plan(check_of(facts), GraphModule(nn.Module(), graph).forward)


def _fuse_rms_norms(graph: Graph) -> None:
    """Those whose result has to be float. PyTorch has one kernel for their eight or so."""
    for result in reversed(graph.nodes):
        norm = norm_of(result)
        if norm and norm.norm == "rms" and norm.bias is None and is_like(norm.x, result):
            replace(result, _insert_rms_norm(result, norm))


def _insert_rms_norm(before: Node, norm: Norm) -> Node:
    x, weight = example(norm.x), norm.weight
    if weight is None or (example(weight).dtype == x.dtype and not norm.weight_offset):
        return insert(before, torch.rms_norm, (norm.x, [x.shape[-1]], weight, norm.eps))
    return insert(before, _rms_norm_in_float32, (norm.x, weight, norm.weight_offset, norm.eps))


def _rms_norm_in_float32(x: Tensor, weight: Tensor, offset: float, eps: float) -> Tensor:
    """In 16 bits, adding the offset would round away most of a small weight."""
    return torch.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, eps).to(x.dtype)
