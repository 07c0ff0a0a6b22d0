"""Reads the functional graph that a compiler is tracing."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mirgemm._torch_private import TO_COPY, FunctionalTensor, get_proxy_slot

CASTS = (TO_COPY, torch.ops.prims.convert_element_type.default)


def node_of(x: Tensor) -> Node | None:
    """A node never changes: a write to x, by any alias, gives x a new one."""
    proxy_mode = get_proxy_mode()
    if proxy_mode is None or not isinstance(x, FunctionalTensor):
        return None
    traced = get_proxy_slot(x.from_functional(), proxy_mode.tracer, None)
    return None if traced is None else traced.proxy.node


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def value_of(node: Node) -> object:
    """Equates the casts and views that each layer makes of x, under autocast or when sharded."""
    if node.target not in CASTS and not is_view(node):
        return node
    return node.target, value_of(first_input(node)), node.args[1:], node.kwargs
