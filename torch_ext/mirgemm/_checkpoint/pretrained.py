"""From a name to a model that is ready to generate."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from mirgemm._checkpoint.errors import fault, listed, require, warn
from mirgemm._checkpoint.files import open_files
from mirgemm._checkpoint.hf_models import skeleton_of
from mirgemm._checkpoint.hub import locate
from mirgemm._checkpoint.load import carry_out, real_device
from mirgemm._checkpoint.plan import plan_for
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype
from mirgemm.nn._scheme import Recipe, scheme_of
from mirgemm.nn._survey import as_globs, idle_globs

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    recipe: Recipe | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> "PreTrainedModel":
    """Builds a transformers model whose linear layers and experts run on mirgemm.

    Weights are read and quantized one at a time, so the float model is never in memory.

    Args:
        name_or_path: A folder, or a name on the Hugging Face hub.
        device: By default, PyTorch's default device.
        recipe: How to quantize a float checkpoint. An FP8 one is used as stored, and takes none.
        skip: With ``recipe``, globs for the full names of layers to leave, such as ``"*.mlp.*"``.
        include: With ``recipe``, globs for heads, routers and gates to convert. ``skip`` wins.
        dtype: That of activations and of the tensors that stay float. By default, the config's.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in transformers, such as ``"eager"`` or ``"sdpa"``.

    Returns:
        An instance of the class that the config names, in evaluation mode.
    """
    require("from_pretrained", "transformers", "safetensors")
    device, skip, include = real_device(device), as_globs(skip), as_globs(include)
    if recipe is not None:
        scheme_of(recipe)
    elif skip or include:
        given = "skip" if skip else "include"
        raise ValueError(f"mirgemm: {given} needs a recipe, as an FP8 checkpoint is used as stored")
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_TYPES)

    with open_files(locate(name_or_path, revision)) as files:
        model = skeleton_of(files, dtype, attn_implementation)
        plan = plan_for(model, files, recipe, skip, include, lenient=True)
        if recipe is None and not any(t.dtype in FP8_TYPES for t in files.tensors.values()):
            raise fault(files.path, 'has no FP8 layer: pass a recipe, such as recipe="row"')
        for argument, globs in ("skip", skip), ("include", include):
            for glob in idle_globs(globs, plan.layers()):
                warn(f"{glob!r} in {argument} matches no layer")
        for name, source in plan.untied.items():
            warn(f"the config ties {name} to {source}, but their values differ: they stay apart")
        if plan.unused:
            warn(f"{type(model).__name__} does not use the checkpoint's {listed(plan.unused)}")
        if names := plan.dequantized():
            warn(f"these FP8 weights cannot stay FP8 here, and are dequantized: {listed(names)}")
        report = carry_out(plan, model, device)
    if not report.converted:
        warn(f"no layer of this model runs on mirgemm. {report}")
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    # A constructor that names a device for a tensor has escaped the meta device.
    torch.nn.Module.to(model, device)
    model.eval()
    return model
