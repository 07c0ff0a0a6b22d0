"""Rules for ``torch.vmap``: one call where the samples are just more rows, and else one each."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mirgemm._library import Operator, library, named_arguments, tensor_operators

Call: TypeAlias = dict[str, Any]
# Takes a call whose mapped tensors have their samples first, and the names of those. Returns one
# call that serves all samples, if there is one.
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
    "_fusing_fp8_mm": _fold_fp8_mm,
    "quantize": _fold_quantize,
    "dequantize": partial(_fold_rows, values="q", scale="scale", block="block"),
    "tiled_mm": _fold_tiled_mm,
    "_fp8_mm_grad_x": lambda call, mapped: call if mapped == {"grad"} else None,
}


def _one_by_one(operator: Operator, call: Call, mapped: set[str], count: int) -> object:
    if count == 0:  # a stand-in sample shows the results' shapes
        call = call | {name: call[name].new_empty(1, *call[name].shape[1:]) for name in mapped}
    samples = zip(*(call[name].unbind() for name in mapped), strict=True)
    results = [operator(**call | dict(zip(mapped, sample, strict=True))) for sample in samples]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:count]
    return tuple(torch.stack(parts)[:count] for parts in zip(*results, strict=True))


def _register(operator: Operator, fold: Fold | None) -> None:
    def rule(
        info: Any, dims: tuple[object, ...], *args: Any, **kwargs: object
    ) -> tuple[object, int]:
        call, mapped = named_arguments(operator, args, kwargs), set()
        for name, dim in zip(call, dims, strict=False):
            if isinstance(dim, int):
                call[name] = call[name].movedim(dim, 0)
                mapped.add(name)
        if fold and (folded := fold(call, mapped)):
            return operator(**folded), 0
        return _one_by_one(operator, call, mapped, info.batch_size), 0

    torch.library.register_vmap(operator, rule, lib=library)


def register() -> None:
    for name, operator in tensor_operators().items():
        _register(operator, _FOLDS.get(name))
