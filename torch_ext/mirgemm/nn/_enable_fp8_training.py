"""Has a model's linear layers and stacked experts train in FP8."""

from collections.abc import Iterable
from typing import get_args

from torch import nn

from mirgemm._training import TrainingRecipe
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._report import ConversionReport, Swapped, report_of
from mirgemm.nn._scheme import check_recipe
from mirgemm.nn._survey import choose_layers
from mirgemm.nn._trainable import make_trainable


def enable_fp8_training(
    model: nn.Module,
    recipe: TrainingRecipe = "row",
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
) -> ConversionReport:
    """Runs the forward and backward products of a model's layers in FP8, from now on.

    It works in place, on the layers that ``quantize_model`` would take. They keep their parameters,
    which are quantized anew for each product. A layer that is frozen in FP8 already keeps its
    forward pass, and its input's gradient runs in FP8. Call it before sharding or compiling.

    - The model may be a single layer, and a second call changes the recipe. ``deepcopy`` and
      pickles keep the recipe, and a pickle needs ``weights_only=False``. ``quantize_model``
      converts the trained model as any other.
    - A bias and its gradient are not quantized. Under autocast, a float32 weight is quantized
      directly, and gets a float32 gradient.
    - A product saves its input as FP8, and the weight itself. Unless they are compiled, layers that
      share an input each quantize and save it. Activation checkpointing gives the same bits.
    - Each expert has ``"row"`` and ``"block"`` scales of its own, but ``"tensor"`` spans them all.
      The input that experts save is padded by up to 127 rows for each.
    - A frozen weight whose blocks' height is no multiple of 32, as in MXFP8, is quantized again for
      each backward pass.
    - FSDP2 gathers float weights. Inductor fuses a 16-bit SwiGLU, and its gradients, with their
      quantization, and the number of tokens may be dynamic.

    Args:
        model: Any module, on any devices.
        recipe: What a scale covers: a ``"row"`` of an operand along the summed dimension, a
            ``"block"`` of 128×128 weights or 128 other values, or the whole ``"tensor"``.
        skip: Globs for the full names of layers to leave, such as ``"*.mlp.*"``.
        include: Globs for heads, routers and gates to take, as ``"lm_head"``. ``skip`` wins.

    Returns:
        What now trains in FP8, and what was left and why.
    """
    check_recipe(recipe, get_args(TrainingRecipe))
    names, left = choose_layers(model, skip, include, training=True)
    return report_of({name: _enable(model.get_submodule(name), recipe) for name in names}, left)


def _enable(layer: nn.Module, recipe: TrainingRecipe) -> Swapped:
    if isinstance(layer, Fp8Module):
        description = f"{recipe} scales for the input's gradient; the weight is frozen"
        weights = list(layer._quantized_tensors().values())
    else:
        make_trainable(layer)
        description = f"{recipe} scales for all three products"
        weights = [each for name, each in layer.named_parameters(recurse=False) if name != "bias"]
    vars(layer)["_training_recipe"] = recipe
    size = sum(weight.nbytes for weight in weights)
    return Swapped(description, size, size)
