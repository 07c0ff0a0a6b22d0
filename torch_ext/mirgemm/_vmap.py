"""Rules for ``torch.vmap``: one call where the samples are just more rows, and else one each.

Mapping ``x`` or ``q``, with or without its scale, makes one call. So does mapping a fused
operator's ``residual`` beside ``x``, or ``gate`` and ``up``. It takes a call for each sample to map
anything else, and with ``act_quant="tensor"``, a mapped static scale, blocks of several rows,
``per_tensor`` or a given ``scale``. ``tiled_mm`` makes one call, unless a mapped ``b`` is shared by
a batch of ``a``. The operators for experts and for training take a call for each sample.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mirgemm._library import (
    Operator,
    flatten,
    library,
    named_arguments,
    tensor_operators,
    unflatten,
)

Call: TypeAlias = dict[str, Any]
# Takes a flat call whose mapped tensors have their samples first, and the names of those. Returns
# one call that serves all samples, if there is one.
Fold: TypeAlias = Callable[[Call, set[str]], Call | None]


def _fold_rows(call: Call, mapped: set[str], values: str, scale: str, block: str) -> Call | None:
    """Folds samples into the leading sizes of ``values``, and makes its scale follow."""
    if values not in mapped or not mapped <= {values, scale}:
        return None
    samples, cells, size = call[values], call.get(scale), call.get(block)
    # The extra dimension would make a bad call good, or a good one bad.
    if samples.dim() == 1 or (size and size[0] != 1):
        return None
    if cells is None or (scale not in mapped and size is None and cells.numel() == 1):
        return call
    if scale not in mapped:
        cells = cells.expand(samples.shape[0], *cells.shape)
    if size is None and all(length == 1 for length in cells.shape[1:]):
        cells = cells.reshape(samples.shape[0], *[1] * (samples.dim() - 2))
        cells = cells.expand(samples.shape[:-1])
    return call | {scale: cells}


def _fold_fp8_mm(call: Call, mapped: set[str]) -> Call | None:
    # Each sample would have one scale of its own, and no mode takes several such.
    if call["act_quant"] == "tensor" or (call["act_quant"] == "static" and "x_scale" in mapped):
        return None
    return _fold_rows(call, mapped, "x", "x_scale", "x_block")


def _fold_alike(call: Call, mapped: set[str], first: str, second: str) -> Call | None:
    """Folds samples into two tensors with the same rows, of which the second is optional."""
    # A given scale comes back, and must keep its shape.
    if call.get("scale") is not None or call.get("out_scale") is not None:
        return None
    if first not in mapped or not mapped <= {first, second} or call[first].dim() == 1:
        return None
    if call[second] is None or second in mapped:
        return call
    return call | {second: call[second].expand(call[first].shape[0], *call[second].shape)}


def _fold_fused_mm(call: Call, mapped: set[str]) -> Call | None:
    folded = _fold_fp8_mm(call, mapped - {"residual"})
    return folded and _fold_alike(folded, mapped - {"x_scale"}, "x", "residual")


def _fold_norm_quantize(call: Call, mapped: set[str]) -> Call | None:
    # A weight or bias for each batch needs a 3-D x.
    if any(call[name] is not None and call[name].dim() != 1 for name in ("weight", "bias")):
        return None
    return _fold_alike(call, mapped, "x", "residual")


def _fold_quantize(call: Call, mapped: set[str]) -> Call | None:
    # A given scale comes back, and must keep its shape.
    if call["per_tensor"] or call["scale"] is not None:
        return None
    return _fold_rows(call, mapped, "x", "scale", "block")


def _fold_tiled_mm(call: Call, mapped: set[str]) -> Call | None:
    a_rank, b_rank = (call[name].dim() - (name in mapped) for name in "ab")
    if a_rank >= 2 and b_rank == 2 and mapped == {"a"}:
        return call
    # Otherwise the call is bad, or each sample's b would have to be copied for every matrix of a.
    if not a_rank == b_rank >= 2:
        return None
    count = call[min(mapped)].shape[0]
    return call | {
        name: call[name].expand(count, *call[name].shape) for name in {"a", "b"} - mapped
    }


_FOLDS: Mapping[str, Fold] = {
    "fp8_mm": _fold_fp8_mm,
    "fp8_multi_mm": _fold_fp8_mm,
    "fp8_fused_mm": _fold_fused_mm,
    "fp8_fused_mm_quantize": _fold_fused_mm,
    "norm_quantize": _fold_norm_quantize,
    "gated_quantize": partial(_fold_alike, first="gate", second="up"),
    "quantize": _fold_quantize,
    "dequantize": partial(_fold_rows, values="q", scale="scale", block="block"),
    "tiled_mm": _fold_tiled_mm,
    "_fp8_mm_grad_x": lambda call, mapped: call if mapped == {"grad"} else None,
}


def _one_by_one(operator: Operator, call: Call, mapped: set[str], count: int) -> object:
    if count == 0:  # a stand-in sample shows the results' shapes
        call = call | {name: call[name].new_empty(1, *call[name].shape[1:]) for name in mapped}
    samples = zip(*(call[name].unbind() for name in mapped), strict=True)
    calls = (call | dict(zip(mapped, sample, strict=True)) for sample in samples)
    results = [operator(**unflatten(operator, each)) for each in calls]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:count]
    return type(results[0])(torch.stack(parts)[:count] for parts in zip(*results, strict=True))


def _sample_dims(folded: object) -> object:
    # Only norm_quantize's empty stand-in for a sum has no dimension for the samples.
    if isinstance(folded, tuple):
        return tuple(0 if result.dim() > 1 else None for result in folded)
    return 0


def _register(operator: Operator, fold: Fold | None) -> None:
    def rule(
        info: Any, dims: tuple[object, ...], *args: Any, **kwargs: object
    ) -> tuple[object, object]:
        named = named_arguments(operator, args, kwargs)
        call, mapped = flatten(operator, named), set()
        for name, dim in flatten(operator, dict(zip(named, dims, strict=False))).items():
            if isinstance(dim, int):
                call[name] = call[name].movedim(dim, 0)
                mapped.add(name)
        if fold and (folded := fold(call, mapped)):
            results = operator(**unflatten(operator, folded))
            return results, _sample_dims(results)
        return _one_by_one(operator, call, mapped, info.batch_size), 0

    torch.library.register_vmap(operator, rule, lib=library)


def register() -> None:
    for name, operator in tensor_operators().items():
        _register(operator, _FOLDS.get(name))
