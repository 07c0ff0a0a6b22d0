"""Has whatever computes a product's input quantize it too, once for all who read it."""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import torch
from torch.fx import Graph, Node

from mirgemm._fusing.activations import activation_of
from mirgemm._fusing.calls import (
    Arguments,
    arguments_of,
    calls_of,
    erase_unread,
    insert_call,
    is_fusible,
    replace,
    results_of,
)
from mirgemm._fusing.nodes import (
    ADD,
    are_equal,
    before_casts,
    example,
    is_call,
    is_contiguous,
    is_float,
    is_like,
    is_read_only_by,
    is_stored,
    value_of,
)
from mirgemm._fusing.norms import norm_of
from mirgemm._fusing.quantization import Quantization
from mirgemm._library import Operator, ops
from mirgemm._torch_private import garbles_dtypes


def fuse_quantization(graph: Graph, gains_from_a_pass: Callable[[Node], bool]) -> None:
    """An x with one reader and no such producer is left to that reader, unless it gains."""
    readers: dict[tuple[object, Quantization, Node | None], list[Node]] = defaultdict(list)
    kinds = ops.fp8_mm.default, ops.fp8_multi_mm.default, ops.fp8_fused_mm.default
    for product in calls_of(graph, *kinds):
        call = arguments_of(product)
        if call["act_quant"] != "none" and not (_out_dtype(call) and garbles_dtypes()):
            readers[value_of(call["x"]), Quantization.of(call), call["x_scale"]].append(product)

    for (_, rule, fixed_scale), products in readers.items():
        first = products[0]
        x, how = arguments_of(first)["x"], {"scale": fixed_scale, **rule.by_rows()}
        results = None
        # These see one row at a time, and store no float x for other readers.
        if not rule.per_tensor and _is_only_for(x, products):
            for producer in _from_product, _from_norm, _from_activation:
                results = results or producer(x, how, first)
        wants_pass = len(products) > 1 or (not rule.per_tensor and gains_from_a_pass(x))
        if results is None and wants_pass:
            call = {"x": x, "per_tensor": rule.per_tensor, **how}
            results = results_of(insert_call(first, ops.quantize.default, call))
        if results is not None:
            q, scale, *unread = results
            for product in products:
                _pass_quantized(product, q, scale, rule)
            erase_unread(unread)


def _out_dtype(call: Arguments) -> torch.dtype | None:
    """What a call has to pass for the same result, once its x is FP8."""
    dtype: torch.dtype = call["out_dtype"] or example(call["x"]).dtype
    return None if dtype == torch.bfloat16 else dtype


def _is_only_for(x: Node, products: list[Node]) -> bool:
    are_inputs = all(arguments_of(product).get("residual") is not x for product in products)
    return are_inputs and is_read_only_by(before_casts(x), products)


def _from_product(x: Node, how: Arguments, before: Node) -> list[Node] | None:
    if not is_fusible(product := before_casts(x), ops.fp8_fused_mm.default):
        return None
    call = arguments_of(product) | {f"out_{name}": v for name, v in how.items()}
    return results_of(insert_call(before, ops.fp8_fused_mm_quantize.default, call))


def _from_norm(x: Node, how: Arguments, before: Node) -> list[Node] | None:
    if (norm := norm_of(x)) is None:
        return None
    call, total = norm._asdict() | how, norm.x
    if is_summed := _is_residual_sum(total):
        call["residual"], call["x"] = total.args
    node = insert_call(before, ops.norm_quantize.default, call)
    results = results_of(node)
    if is_summed:
        # The norm's own steps come before this. They go, unless a backward pass needs them.
        total.replace_all_uses_with(results[2], lambda reader: reader > node)
    return results


def _is_residual_sum(total: Node) -> bool:
    """If a term has yet to be computed, Inductor's kernel for it may as well add."""
    if not is_call(total, *ADD) or len(total.all_input_nodes) != 2 or not is_contiguous(total):
        return False
    return all(is_like(term, total) and is_stored(term) for term in total.all_input_nodes)


def _from_activation(x: Node, how: Arguments, before: Node) -> list[Node] | None:
    found = activation_of(x)
    if found is None or not is_float(found.gate):
        return None
    gate, result = example(found.gate), example(x)
    if gate.device != result.device or not are_equal(gate.shape, result.shape):
        return None
    if not all(is_like(node, found.gate) and is_stored(node) for node in found.inputs):
        return None
    call = {"gate": found.gate, "up": found.up, "activation": found.name, **how}
    return results_of(insert_call(before, ops.gated_quantize.default, call))


def _pass_quantized(product: Node, q: Node, scale: Node, rule: Quantization) -> None:
    call = arguments_of(product)
    changes = {
        "x": q,
        "x_scale": scale,
        "x_block": rule.block,
        "act_quant": "none",
        "act_pow2": False,
        "act_amax_limit": None,
        "out_dtype": _out_dtype(call),
    }
    # A new node, as Inductor would hold the old one to the arguments that it was traced with.
    replace(product, insert_call(product, cast(Operator, product.target), call | changes))
