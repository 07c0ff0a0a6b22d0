"""Traces a product as a quantization, which it may share with others, and an FP8 product."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from mirgemm._fusing.quantization import Quantization, is_certain
from mirgemm._library import Operator, named_arguments, ops

# Up to here the product's own kernel quantizes x, and nothing beats a single launch.
_FEW_ROWS = 16

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def split_product(
    mode: FunctionalTensorMode,
    operator: Operator,
    types: Sequence[type],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Any:
    """What the operator does under functionalization. It adds no guard on the number of rows."""
    call = named_arguments(operator, args, kwargs)
    x = call["x"]
    with mode:
        if call["act_quant"] == "none" or is_certain(math.prod(x.shape[:-1]) <= _FEW_ROWS):
            return ops.fp8_mm.default(**call)
        quantization = Quantization.of(call)
        q, scale = _quantize_once(x, call["x_scale"], quantization)
        return ops.fp8_mm.default(
            **call
            | {
                "x": q,
                "x_scale": scale,
                "x_block": quantization.block,
                "act_quant": "none",
                "act_pow2": False,
                "act_amax_limit": None,
                "out_dtype": call["out_dtype"] or x.dtype,
            }
        )


def _quantize_once(
    x: Tensor, scale: Tensor | None, quantization: Quantization
) -> tuple[Tensor, Tensor]:
    """Inductor merges common subexpressions only for training, so we must not repeat any."""
    proxy_mode = get_proxy_mode()
    if proxy_mode is None or scale is not None or not isinstance(x, FunctionalTensor):
        return quantization(x, scale)
    # A node of a functional graph never changes: a write to x, by any alias, gives x a new one.
    traced = get_proxy_slot(x.from_functional(), proxy_mode.tracer, None)
    if traced is None:
        return quantization(x, scale)

    # Kept on the mode, the results last just as long as the trace.
    done: dict[object, tuple[Tensor, Tensor]] = vars(proxy_mode).setdefault("_mirgemm_done", {})
    key = _value_of(traced.proxy.node), quantization
    if key not in done:
        done[key] = quantization(x, scale)
    return done[key]


def _value_of(node: Node) -> object:
    """Equates the casts and views that each layer makes of x, under autocast or when sharded."""
    if node.target not in _CASTS and not getattr(node.target, "is_view", False):
        return node
    return node.target, _value_of(node.all_input_nodes[0]), node.args[1:], node.kwargs
