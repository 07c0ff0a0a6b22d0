"""Swaps a model's linear layers and stacked experts for FP8 ones."""

import warnings
from collections.abc import Iterable

from torch import nn

from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._float_layers import bias_of, weight_of
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._report import ConversionReport, Swapped, report_of
from mirgemm.nn._save_guard import guard_saving
from mirgemm.nn._scheme import Recipe, quantize_weight, scheme_of
from mirgemm.nn._survey import idle_globs, survey


def quantize_model(
    model: nn.Module, recipe: Recipe = "row", *, skip: str | Iterable[str] = ()
) -> ConversionReport:
    """Replaces each ``nn.Linear`` and transformers' ``Conv1D`` with an ``Fp8Linear``, in place.

    transformers' modules of stacked experts become ``Fp8Experts``. Each float layer is let go
    before the next is quantized. A layer is left as it is if swapping it could change what the
    model does, as with a tied weight.

    Args:
        model: Any module, on any devices.
        recipe: ``"row"``, ``"block"``, ``"tensor"`` or ``"weight_only"``, as for ``Fp8Linear``.
        skip: Globs for the full names of layers to leave, such as ``"lm_head"`` or ``"*.mlp.*"``.

    Returns:
        What was converted, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"mirgemm: model must be an nn.Module, got {type(model).__name__}")
    scheme_of(recipe)
    globs = [skip] if isinstance(skip, str) else list(skip)
    reasons = survey(model, globs)
    for glob in idle_globs(globs, reasons):
        warnings.warn(f"mirgemm: {glob!r} in skip matches no layer", stacklevel=2)

    swapped = {
        name: swap_layer(model, name, recipe) for name, reason in reasons.items() if reason is None
    }
    guard_saving(model)
    return report_of(swapped, {name: reason for name, reason in reasons.items() if reason})


def swap_layer(model: nn.Module, name: str, recipe: Recipe) -> Swapped:
    old = model.get_submodule(name)
    new: Fp8Module
    if stacks_experts(old):
        new = Fp8Experts.from_experts(old, recipe)
    else:
        weight, scale = quantize_weight(weight_of(old), recipe)
        # The bias stays the same object, as an optimizer or another layer may hold it.
        new = Fp8Linear._from_tensors(weight, scale, bias_of(old), scheme=scheme_of(recipe))
    model.set_submodule(name, new.train(old.training))
    return Swapped.of(new, getattr(old, new._WEIGHTS[0]).dtype)
