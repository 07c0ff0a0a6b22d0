"""Swaps a model's linear layers for FP8 ones."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from mirgemm.nn._float_layers import bias_of, weight_of
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._report import ConversionReport
from mirgemm.nn._scheme import Recipe, quantize_weight, scheme_of
from mirgemm.nn._survey import survey


def quantize_model(
    model: nn.Module, recipe: Recipe = "row", *, skip: str | Iterable[str] = ()
) -> ConversionReport:
    """Replaces each ``nn.Linear`` and transformers' ``Conv1D`` with an ``Fp8Linear``, in place.

    Each float weight is let go before the next is quantized. A layer is left as it is if swapping
    it could change what the model does, as with a tied weight.

    Args:
        model: Any module, on any devices.
        recipe: ``"row"``, ``"block"``, ``"tensor"`` or ``"weight_only"``, as for ``Fp8Linear``.
        skip: Globs for the full names of layers to leave, such as ``"lm_head"`` or ``"*.mlp.*"``.

    Returns:
        What was converted, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"mirgemm: model must be an nn.Module, got {type(model).__name__}")
    scheme = scheme_of(recipe)
    globs = [skip] if isinstance(skip, str) else list(skip)
    reasons = survey(model, globs)
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in reasons):
            warnings.warn(f"mirgemm: {glob!r} in skip matches no linear layer", stacklevel=2)

    converted, bytes_before, bytes_after = {}, 0, 0
    for name in (name for name, reason in reasons.items() if reason is None):
        linear = model.get_submodule(name)
        weight, scale = quantize_weight(weight_of(linear), recipe)
        # The bias stays the same object, as an optimizer or another layer may hold it.
        layer = Fp8Linear._from_tensors(weight, scale, bias_of(linear), scheme=scheme)
        model.set_submodule(name, layer.train(linear.training))
        converted[name] = layer._describe()
        bytes_before += weight_of(linear).nbytes
        bytes_after += weight.nbytes + scale.nbytes
    return ConversionReport(
        converted=converted,
        left={name: reason for name, reason in reasons.items() if reason is not None},
        bytes_before=bytes_before,
        bytes_after=bytes_after,
    )
