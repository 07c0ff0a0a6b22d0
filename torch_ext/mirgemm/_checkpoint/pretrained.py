"""From a name to a model that is ready to generate."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch

from mirgemm._checkpoint import hf
from mirgemm._checkpoint.errors import fault, listed, require, warn
from mirgemm._checkpoint.files import CONFIG, open_files
from mirgemm._checkpoint.hub import Source, locate
from mirgemm._checkpoint.load import carry_out
from mirgemm._checkpoint.placement import STRATEGIES, Device, Placement, inferred_map, real_device
from mirgemm._checkpoint.plan import Plan, plan_for
from mirgemm._checkpoint.skeleton import skeleton_of
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype
from mirgemm.nn._origins import is_transformers
from mirgemm.nn._scheme import Recipe, scheme_of
from mirgemm.nn._survey import as_globs, idle_globs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_DTYPES = {"auto": None} | {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_TYPES}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: Device | None = None,
    recipe: Recipe | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    dtype: torch.dtype | Literal["auto", "bfloat16", "float16", "float32"] | None = None,
    attn_implementation: str | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[Any, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> "PreTrainedModel":
    """Builds a transformers or diffusers model whose linear layers and experts run on mirgemm.

    Weights are read and quantized one at a time, so the float model is never in memory.

    A cached model loads while the hub is down. What does not fit the GPUs of a ``device_map`` goes
    to the CPU and then to the disk, whose files are removed when the model is freed. Type checkers
    take the result for one of transformers' models, so ``cast`` one of diffusers'.

    It takes some checkpoints that ``load_checkpoint`` refuses, and warns of each:

    - Whole float modules that the class lacks, such as BERT's pooler, are not read. ``mirgemm
      convert`` copies them.
    - Weights that the config ties, but that are stored with different values, are not tied.
    - If ``architectures`` names no class of transformers, the ``model_type``'s class for that task
      stands in, and for a decoder with no task the causal language model. A subclass that
      ``save_checkpoint`` wrote comes back as its base.

    Args:
        name_or_path: A folder, or a name on the Hugging Face hub.
        device: By default, PyTorch's default device.
        recipe: How to quantize a float checkpoint. An FP8 one is used as stored, and takes none.
        skip: With ``recipe``, globs for the full names of layers to leave, such as ``"*.mlp.*"``.
        include: With ``recipe``, globs for heads, routers and gates to convert. ``skip`` wins.
        dtype: That of activations and of the tensors that stay float. By default, or with
            ``"auto"``, the config's.
        attn_implementation: As in transformers, such as ``"eager"`` or ``"sdpa"``.
        device_map: In place of ``device``: ``"auto"``, or a device or ``"disk"`` for each module.
        max_memory: With ``"auto"``, the most to take of each device, as ``{0: "20GiB"}``.
        offload_folder: Where weights on ``"disk"`` go. By default, the folder for temporary files.
        subfolder: The model's place in the folder or repository, such as ``"transformer"``.
        variant: A word in the names of the weight files, such as ``"fp16"``.
        revision: A branch, tag or commit on the hub.
        cache_dir: The hub's cache. By default, the one that ``HF_HOME`` gives.
        token: For the hub. By default, the one that is logged in.
        local_files_only: Whether to read only what is cached.

    Returns:
        An instance of the class that the config names, in evaluation mode.
    """
    require("from_pretrained", "transformers", "safetensors")
    skip, include = as_globs(skip), as_globs(include)
    if recipe is not None:
        scheme_of(recipe)
    elif skip or include:
        given = "skip" if skip else "include"
        raise ValueError(f"mirgemm: {given} needs a recipe, as an FP8 checkpoint is used as stored")
    if isinstance(dtype, str):
        if dtype not in _DTYPES:
            raise ValueError(f"mirgemm: dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
        dtype = _DTYPES[dtype]
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_TYPES)
    places = _places(device, device_map)

    source = Source(name_or_path, revision, subfolder, variant, cache_dir, token, local_files_only)
    with open_files(locate(source), variant) as files:
        model: Any = skeleton_of(files, dtype, attn_implementation)
        plan = plan_for(model, files, recipe, skip, include, lenient=True)
        if recipe is None and not any(t.dtype in FP8_TYPES for t in files.tensors.values()):
            raise fault(files.path, 'has no FP8 layer: pass a recipe, such as recipe="row"')
        _warn_of_surprises(plan, type(model).__name__, skip, include)
        if isinstance(places, str):
            places = inferred_map(model, places, max_memory, [swap.name for swap in plan.swaps])
        placement = Placement(places, offload_folder)
        report = carry_out(plan, model, placement)
        if recipe is None and report.converted:  # or transformers will save it, as floats
            hf.models.note_format(model, files.settings(CONFIG).values)
    if not report.converted:
        warn(f"no layer of this model runs on mirgemm. {report}")
    if is_transformers(model):
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    placement.dispatch(model)
    if source.is_local():  # on the hub, transformers takes an adapter for one of another model
        hf.adapters.load(model, files.folder)
    ready: PreTrainedModel = model.eval()
    return ready


def _places(
    device: Device | None, device_map: Device | Mapping[str, Device] | None
) -> str | Mapping[str, Device]:
    """A map, or the name of a way to work one out."""
    if device is not None and device_map is not None:
        raise ValueError("mirgemm: pass device or device_map, and not both")
    if isinstance(device_map, Mapping) or (
        isinstance(device_map, str) and device_map in STRATEGIES
    ):
        return device_map
    if device_map == "cuda":  # as in transformers, each process of torchrun takes its own
        device_map = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return {"": real_device(device if device_map is None else device_map)}


def _warn_of_surprises(plan: Plan, model: str, skip: list[str], include: list[str]) -> None:
    for argument, globs in ("skip", skip), ("include", include):
        for glob in idle_globs(globs, plan.layers()):
            warn(f"{glob!r} in {argument} matches no layer")
    for name, source in plan.untied.items():
        warn(f"the config ties {name} to {source}, but their values differ: they stay apart")
    if plan.unused:
        warn(f"{model} does not use the checkpoint's {listed(plan.unused)}")
    if names := plan.dequantized():
        warn(f"these FP8 weights cannot stay FP8 here, and are dequantized: {listed(names)}")
