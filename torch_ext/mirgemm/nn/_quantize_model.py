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

    Each layer is converted on its own device, and its bias stays the same ``Parameter``. These are
    left, with a reason in the report:

    - A layer that shares its weight's memory, or is registered in two places. A whole block that is
      used twice is converted.
    - A part of an adapter, or of one of PyTorch's fused modules, such as ``MultiheadAttention``.
    - A square ``Conv1D`` in a module of your own, which may read it as ``[K, N]``, unless it is in
      ``include``.
    - A layer with a ``forward`` of its own (but for ``FalconLinear``), hooks (but for
      accelerate's), a parametrization, or another tensor or submodule.
    - Experts with a gating function that ``fp8_experts`` lacks, a norm for each expert, or a class
      without transformers' ``use_experts_implementation``, other than Llama 4's.
    - A weight that is float64, a ``DTensor``, lazy, or on the meta device among real ones.
    - The model itself, and layers in one of accelerate's ``preload_module_classes``.

    If a state dict has other linear layers in FP8 than the model, loading it swaps those to match,
    but an unpickled model refuses it. ``resize_token_embeddings`` replaces an included ``lm_head``
    with a frozen float layer, which another call converts. transformers' ``half`` and ``float``,
    which refuse any quantized model, are wrapped to allow the cast.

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
