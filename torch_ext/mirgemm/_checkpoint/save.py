"""Writes a model as a checkpoint."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import diffusers_models, hf_models
from mirgemm._checkpoint.errors import listed, require
from mirgemm._checkpoint.export import Export
from mirgemm._checkpoint.files import CONFIG, DTYPES, STEM
from mirgemm._checkpoint.formats import without_quantization
from mirgemm._checkpoint.packing import Dialect, Item
from mirgemm._checkpoint.settings import Settings
from mirgemm._checkpoint.slots import Slot, slots_of
from mirgemm._checkpoint.wrappers import plain_name, unwrapped
from mirgemm._checkpoint.writer import draft_for, is_weight_file
from mirgemm.nn._module import Fp8Module

# The options of `save_pretrained` that ask for other files, and what to do in place of each.
_REFUSED = {
    "push_to_hub": "call the model's push_to_hub",
    "variant": "variants share a config, so save to a folder of its own",
    "use_flashpack": "FP8 layers are saved as safetensors",
    "distributed_checkpoint": "save the model before it is parallelized",
}


def save_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a model so that ``load_checkpoint`` restores it bit for bit.

    A checkpoint that is at ``path`` already is replaced only once the new one is whole. Other files
    in its folder stay.

    Args:
        model: Any module. One of transformers' is saved with its configs, and transformers can
            load it without mirgemm.
        path: A folder, or a name that ends in ``.safetensors`` for a single file with no config.
    """
    target = Path(path)
    _save(model, target, single_file=target.suffix == ".safetensors" and not target.is_dir())


def save_pretrained(model: nn.Module, arguments: Mapping[str, Any]) -> None:
    """Stands in for the method of transformers and diffusers, and takes its arguments by name."""
    for option, remedy in _REFUSED.items():
        if arguments.get(option):
            raise ValueError(f"mirgemm: a model with FP8 layers cannot take {option}: {remedy}")
    if arguments.get("is_main_process", True):
        if arguments.get("state_dict") is not None:
            _check_is_own(arguments["state_dict"], model)
        size = arguments.get("max_shard_size")
        _save(model, Path(arguments["save_directory"]), shard_bytes=size and _bytes_of(size))


def _save(
    model: nn.Module, path: Path, *, single_file: bool = False, shard_bytes: int | None = None
) -> None:
    require("save_checkpoint", "safetensors", "numpy")
    if not single_file and path.exists() and not path.is_dir():
        raise FileExistsError(f"mirgemm: {path} is neither a folder nor a .safetensors file")
    with unwrapped(model) as model:
        slots = [slot for slot in slots_of(model) if slot.names]
        _check_storable(slots)
        stem = diffusers_models.STEM if diffusers_models.is_diffusers(model) else STEM
        for_others = not single_file or is_weight_file(path, stem)
        export = Export(model, for_others=for_others)
        dialect, items = export.dialect, _items(model, slots, export)

        def check_config() -> None:
            if for_others:
                _check_config_beside(path, dialect)

        if single_file:
            check_config()
            with draft_for(path, single_file=True) as draft:
                dialect.write(items, draft, math.inf)
                draft.publish_file(check_config)
            return

        configs = hf_models.configs_of(model) or diffusers_models.configs_of(model)
        # Unless the model has a config, one that is there is the user's own.
        configs = configs or {CONFIG: Settings.read_optional(path / CONFIG).values}
        with draft_for(path) as draft:
            dialect.write(items, draft, shard_bytes)
            for name, values in configs.items():
                draft.add_json(name, dialect.described(values) if name == CONFIG else values)
            draft.publish_folder(stem)


def _items(model: nn.Module, slots: list[Slot], export: Export) -> Iterator[Item]:
    """A tied tensor is stored once, under its first name."""
    for slot in slots:
        if not any(isinstance(m, Fp8Module) and name in m._QUANTIZED for m, name in slot.holders):
            yield from export.float_items(slot.names[0], slot.tensor)
    for name, module in model.named_modules():
        if isinstance(module, Fp8Module):
            yield from export.fp8_items(name, module)


def _check_config_beside(file: Path, dialect: Dialect) -> None:
    """Raises if other programs would read the file by a config that misdescribes it."""
    config = Settings.read_optional(file.with_name(CONFIG)).values
    is_a_models = "model_type" in config or "_class_name" in config
    names_a_format = is_a_models or config != without_quantization(config)
    if names_a_format and config != json.loads(json.dumps(dialect.described(config))):
        raise FileExistsError(
            f"mirgemm: {file.with_name(CONFIG)} describes weights in another format, so "
            f"{file.name} would be misread: save to the folder, or under another name"
        )


def _check_storable(slots: list[Slot]) -> None:
    if empty := [slot.names[0] for slot in slots if slot.tensor.is_meta]:
        raise RuntimeError(f"mirgemm: meta tensors have no values to save: {listed(empty)}")
    for slot in slots:
        if slot.tensor.dtype not in DTYPES.values():
            raise RuntimeError(
                f"mirgemm: {slot.names[0]} is {slot.tensor.dtype}, which a checkpoint cannot hold"
            )


def _check_is_own(given: Mapping[str, Tensor], model: nn.Module) -> None:
    """accelerate and Trainer pass the model's own state, or a copy of it."""

    def bits(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)

    theirs, own = ({plain_name(n): t for n, t in s.items()} for s in (given, model.state_dict()))
    others = theirs.keys() ^ own.keys() or [
        name for name, tensor in own.items() if not torch.equal(bits(theirs[name]), bits(tensor))
    ]
    if others:
        raise ValueError(
            f"mirgemm: state_dict differs from the model's in {listed(others)}, but a model with "
            "FP8 layers is saved as it is: call load_state_dict first"
        )


def _bytes_of(size: int | str) -> int:
    if isinstance(size, int):
        return size
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])B", size.strip().upper())
    if found is None:
        raise ValueError(f'mirgemm: max_shard_size must be like 5000 or "5GB", got {size!r}')
    return int(float(found[1]) * 1000 ** " KMGT".index(found[2]))
