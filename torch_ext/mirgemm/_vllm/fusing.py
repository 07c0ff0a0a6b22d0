"""Rewrites a functional graph of vLLM's so that its norms and gates go straight to FP8.

A gate moves into the product before it. Then a norm, or such a product, quantizes its own result
if only products read it. No rewrite asks how many tokens there are.

An RMSNorm, with its residual sum, becomes `norm_quantize`. One that a router or an adapter also
reads stays as it is, and so does a LayerNorm. A merged gate and up becomes `fp8_fused_mm_quantize`,
or `fp8_fused_mm` where the next layer takes floats or scales its whole input at once. Any other
input, such as attention's result, goes through `quantize`.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from vllm.ir.ops import fused_add_rms_norm, rms_norm

from mirgemm._vllm.gates import gate_of
from mirgemm._vllm.nodes import (
    arguments_of,
    calls_of,
    insert_call,
    is_like,
    keeps_rows,
    replace,
    reshaped_as,
    result_of,
)

ops = torch.ops.mirgemm

_PRODUCTS = ops.fp8_mm.default, ops.fp8_fused_mm.default, ops.fp8_fused_mm_quantize.default
_NORM_ARGUMENTS = {"x", "weight", "epsilon", "variance_size"}
_DEFAULT_GROUP = 128


def fuse(graph: Graph) -> None:
    for product in calls_of(graph, ops.fp8_mm.default):
        _fuse_gate(product)
    for product in calls_of(graph, ops.fp8_fused_mm.default):
        _quantize_in_product(product)
    for norm in calls_of(graph, rms_norm.torch_op, fused_add_rms_norm.torch_op):
        _quantize_in_norm(norm)
    # From the end, as one product may be the next one's input.
    inputs = {arguments_of(product)["x"] for product in calls_of(graph, *_PRODUCTS)}
    for x in sorted(inputs, reverse=True):
        _quantize_apart(x)


def _fuse_gate(product: Node) -> None:
    merged = product
    if len(product.users) == 1 and keeps_rows(reader := next(iter(product.users))):
        merged = reader
    if _is_fusible(product) and (gate := gate_of(merged)):
        call = arguments_of(product) | {"activation": gate.activation, "merged": True}
        fused = insert_call(product, ops.fp8_fused_mm.default, call)
        replace(gate.result, fused if merged is product else reshaped_as(merged, fused))


def _quantize_in_product(product: Node) -> None:
    if how := _quantization_for(product):
        call = arguments_of(product) | {f"out_{name}": value for name, value in how.items()}
        fused = insert_call(product, ops.fp8_fused_mm_quantize.default, call)
        _feed_readers(product, result_of(fused, 0), result_of(fused, 1), how)


def _quantize_in_norm(norm: Node) -> None:
    given = arguments_of(norm)
    if given.keys() - {"x_residual"} != _NORM_ARGUMENTS:  # a later vLLM's may mean another norm
        return
    x, residual, weight = given["x"], given.get("x_residual"), given["weight"]
    normed, total = norm, None
    if residual:
        results = {user.args[1]: user for user in norm.users}
        normed, total = results.get(0, norm), results.get(1)
    elif _is_residual_sum(x, norm):
        total, (residual, x) = x, x.args
    is_plain = given["variance_size"] is None and (not weight or weight.meta["val"].dim() == 1)
    if is_plain and (not residual or is_like(residual, x)) and (how := _quantization_for(normed)):
        call = {"x": x, "weight": weight, "residual": residual, "eps": given["epsilon"], **how}
        fused = insert_call(norm, ops.norm_quantize.default, call)
        if total:
            replace(total, result_of(fused, 2))
        _feed_readers(normed, result_of(fused, 0), result_of(fused, 1), how)


def _quantize_apart(x: Node) -> None:
    """For a few rows a product would do this itself, which is slower after a kernel of vLLM's."""
    if how := _quantization_for(x, first := min(x.users)):
        quantized = insert_call(first, ops.quantize.default, {"x": x, **how})
        _feed_readers(x, result_of(quantized, 0), result_of(quantized, 1), how)


def _is_residual_sum(x: Node, norm: Node) -> bool:
    """transformers' layers add it themselves. The norm can, if nothing reads the sum earlier."""
    is_sum = x.target is torch.ops.aten.add.Tensor and not x.kwargs
    return is_sum and all(is_like(term, x) for term in x.args) and min(x.users) is norm


def _quantization_for(x: Node, place: Node | None = None) -> dict[str, Any] | None:
    """The arguments that quantize `x` just as each of its readers would, if known by `place`."""
    place = place or x
    rules = [_quantization_for(it, place) if keeps_rows(it) else _rule_of(it, x) for it in x.users]
    rule = rules[0] if rules and all(each == rules[0] for each in rules) else None
    return None if rule is None or (rule["scale"] and rule["scale"] > place) else rule


def _rule_of(reader: Node, x: Node) -> dict[str, Any] | None:
    if not _is_fusible(reader):
        return None
    call = arguments_of(reader)
    # A scale for the whole tensor is not known until all rows are done.
    if call["x"] is not x or call["act_quant"] in ("none", "tensor"):
        return None
    width = (call["x_block"] or call["w_block"] or [_DEFAULT_GROUP])[-1]
    return {
        "scale": call["x_scale"],
        "block": [1, width] if call["act_quant"] == "group" else None,
        "pow2": call["act_pow2"],
        "amax_limit": call["act_amax_limit"],
    }


def _feed_readers(x: Node, q: Node, scale: Node, how: dict[str, Any]) -> None:
    for reader in [user for user in x.users if user not in q.all_input_nodes]:
        if keeps_rows(reader):
            by_rows = scale if how["scale"] else reshaped_as(reader, scale)
            _feed_readers(reader, reshaped_as(reader, q), by_rows, how)
            continue
        call = arguments_of(reader)
        call.update(x=q, x_scale=scale, x_block=how["block"])
        call.update(act_quant="none", act_pow2=False, act_amax_limit=None)
        call["out_dtype"] = call["out_dtype"] or x.meta["val"].dtype
        # A new node, as Inductor would hold the old one to the arguments that it was traced with.
        replace(reader, insert_call(reader, reader.target, call))


def _is_fusible(node: Node) -> bool:
    """Under `VLLM_BATCH_INVARIANT`, compiled and eager calls are to give the same bits."""
    return node.target in _PRODUCTS and str(node.kwargs.get("accum")) != "invariant"
