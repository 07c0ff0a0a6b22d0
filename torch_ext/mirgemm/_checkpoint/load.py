"""Fills a model from a checkpoint."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import hf
from mirgemm._checkpoint.errors import require
from mirgemm._checkpoint.files import open_files
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.hf.config import mark_quantized
from mirgemm._checkpoint.hf.models import computed_values
from mirgemm._checkpoint.placement import Placement, real_device
from mirgemm._checkpoint.plan import Plan, plan_for
from mirgemm._checkpoint.slots import Slot
from mirgemm._checkpoint.wrappers import unwrapped
from mirgemm._eager import fuse_modules
from mirgemm.nn._accelerate import is_offloaded
from mirgemm.nn._report import ConversionReport, report_of
from mirgemm.nn._state_dicts import follow_state_dicts


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
) -> ConversionReport:
    """Loads an FP8 checkpoint into a model, and swaps in ``Fp8Linear`` and ``Fp8Experts``.

    FP8 values and scales are used just as they are stored. Other tensors take the model's dtypes.
    Everything is checked first, so a checkpoint that does not fit leaves the model as it was.

    Only a failing disk or a lack of memory can leave the model half loaded.

    - A folder may also hold a whole set of numbered shards, or name its file in the config's
      ``transformers_weights``. Symbolic links are followed, as the hub's cache needs.
    - Tied weights load from either name and stay tied. Meta weights that a transformers config ties
      become tied, as ``accelerate.init_empty_weights`` leaves them apart.
    - A layer that is FP8 already takes the checkpoint's scheme. If that and the scales' dtype are
      its own, it keeps its storage, so captured graphs stay valid.
    - An FP8 embedding, or a layer that ``quantize_model`` would leave, is dequantized. But one that
      ``save_checkpoint`` stored as FP8 is FP8 again, and no longer tied, unless this model's layer
      has hooks or other members that a swap would lose.
    - A ``Conv1D``'s weight and scale are taken as ``[K, N]``, unless a weight that is not square
      shows that they are ``[N, K]``.
    - For a transformers model, its rules for older names, prefixes and tensors to ignore apply.
      What it computes and does not save, such as rotary frequencies, may be missing.
    - The wrappers of ``torch.compile``, ``checkpoint_wrapper``, ``DataParallel`` and DDP stay, and
      their words in names, such as ``_orig_mod``, are ignored. ``save_checkpoint`` writes none.

    Args:
        model: Any module, on any devices. On the meta device, it never holds a float weight.
        path: A safetensors file, an index of shards, or a folder with either.
        device: Where tensors go that are on the meta device. By default, PyTorch's default device.

    Returns:
        Which layers are FP8 now, and why the others are not.
    """
    require("load_checkpoint", "safetensors")
    placement = Placement({"": real_device(device)})
    with unwrapped(model) as plain, open_files(Path(path)) as files:
        if any(map(is_offloaded, plain.modules())):  # whose hooks would bring the old values back
            raise RuntimeError(
                "mirgemm: the model is offloaded, so its weights cannot be replaced: load the "
                "checkpoint first, or pass from_pretrained a device_map"
            )
        return carry_out(plan_for(plain, files), plain, placement)


def carry_out(plan: Plan, model: nn.Module, placement: Placement) -> ConversionReport:
    """Uses up a plan, one tensor at a time. `placement` is for those that replace meta tensors."""
    for name, slot, values in _unstored_values(plan, model):
        slot.fill(values, placement.device_of(name))
    # Fills come first, as swaps take over the biases. Each is dropped, since it refers to its layer
    # and would keep a float weight alive.
    while plan.fills:
        plan.fills.popleft().run(placement)
    follow_state_dicts(model, (swap.name for swap in plan.swaps), plan.recipe)
    swapped = {}
    for swap in plan.swaps:
        swapped[swap.name] = swap.run(model, placement.device_of(swap.name))
        placement.offload(model.get_submodule(swap.name), [swap.name, *swap.aliases])
    hf.ties.forget_broken(model)
    mark_quantized(model)
    fuse_modules(model)
    return report_of(swapped, plan.left)


def _unstored_values(plan: Plan, model: nn.Module) -> list[tuple[str, Slot, Tensor]]:
    """Values for the meta tensors that no checkpoint holds. Raises unless all have some."""
    names = {module: name for name, module in model.named_modules()}
    values = []
    for slot in plan.unstored:
        module, attribute = slot.holders[0]
        if slot.tensor.is_meta:
            name = member(names[module], attribute)
            computed = computed_values(model, names[module], attribute)
            if computed is None:
                raise RuntimeError(
                    f"mirgemm: {name} is on the meta device and is not part of a checkpoint: "
                    "give it its values before loading"
                )
            values.append((name, slot, computed))
    return values
