"""Traces a product as a quantization, which it may share with others, and an FP8 product."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mirgemm._fusing.gating import factors_of
from mirgemm._fusing.nodes import node_of, value_of
from mirgemm._fusing.quantization import Quantization, is_certain
from mirgemm._fusing.residual import store_residual
from mirgemm._library import Operator, named_arguments, ops

# Up to here the product's own kernel quantizes x, and nothing beats a single launch.
_FEW_ROWS = 16


def split_product(
    mode: Any,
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
    node = node_of(x)
    if node is None or scale is not None:
        return quantization(x, scale)

    # Kept on the mode, the results last just as long as the trace.
    kept = vars(get_proxy_mode())
    done: dict[object, tuple[Tensor, Tensor]] = kept.setdefault("_mirgemm_done", {})
    key = value_of(node), quantization
    if key not in done:
        done[key] = _quantize(x, node, quantization)
    return done[key]


def _quantize(x: Tensor, node: Node, quantization: Quantization) -> tuple[Tensor, Tensor]:
    if x.is_cuda and not quantization.per_tensor and (factors := factors_of(node)):
        return factors.quantize(x, quantization)
    store_residual(node)
    return quantization(x, None)
