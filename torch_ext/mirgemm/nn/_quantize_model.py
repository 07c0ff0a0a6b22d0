"""Swaps a model's linear layers and stacked experts for FP8 ones."""

from collections.abc import Iterable

from torch import nn

from mirgemm.nn._report import ConversionReport, report_of
from mirgemm.nn._scheme import Recipe, scheme_of
from mirgemm.nn._state_dicts import follow_state_dicts
from mirgemm.nn._survey import choose_layers
from mirgemm.nn._swapping import swap_layer


def quantize_model(
    model: nn.Module,
    recipe: Recipe = "row",
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
) -> ConversionReport:
    """Replaces each ``nn.Linear`` and transformers' ``Conv1D`` with an ``Fp8Linear``, in place.

    transformers' modules of stacked experts become ``Fp8Experts``. Each float layer is let go
    before the next is quantized. A layer is left as it is if swapping it could change what the
    model does, as with a tied weight. Output heads, routers and gates stay float by default.

    Args:
        model: Any module, on any devices.
        recipe: ``"row"``, ``"block"``, ``"tensor"`` or ``"weight_only"``, as for ``Fp8Linear``.
        skip: Globs for the full names of layers to leave, such as ``"*.mlp.*"``.
        include: Globs for heads, routers and gates to convert, as ``"lm_head"``. ``skip`` wins.

    Returns:
        What was converted, and what was left and why.
    """
    # Both of these import this package.
    from mirgemm._checkpoint.hf.config import mark_quantized
    from mirgemm._eager import fuse_modules

    scheme_of(recipe)
    names, left = choose_layers(model, skip, include)
    follow_state_dicts(model, names, recipe)
    swapped = {name: swap_layer(model, name, recipe) for name in names}
    mark_quantized(model)
    fuse_modules(model)
    return report_of(swapped, left)
