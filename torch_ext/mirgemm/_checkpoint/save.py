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

from mirgemm._checkpoint import diffusers_models, hf
from mirgemm._checkpoint.errors import listed, require
from mirgemm._checkpoint.export import Export
from mirgemm._checkpoint.files import CONFIG, DTYPES
from mirgemm._checkpoint.formats import without_quantization
from mirgemm._checkpoint.packing import Dialect, Item
from mirgemm._checkpoint.placement import brought_back
from mirgemm._checkpoint.settings import Settings
from mirgemm._checkpoint.slots import Slot, slots_of
from mirgemm._checkpoint.wrappers import plain_name, unwrapped
from mirgemm._checkpoint.writer import draft_for, is_weight_file, other_variants
from mirgemm.nn._accelerate import is_offloaded
from mirgemm.nn._module import Fp8Module

# The options of `save_pretrained` that ask for other files, and what to do in place of each.
_REFUSED = {
    "use_flashpack": "FP8 layers are saved as safetensors",
    "distributed_checkpoint": "save the model before it is parallelized",
}
_FOR_THE_HUB = ("commit_message", "create_pr", "private", "token")


def save_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a model so that ``load_checkpoint`` restores it bit for bit.

    A checkpoint that is at ``path`` already is replaced only once the new one is whole. Other files
    in its folder stay.

    The model may be offloaded, and code that it brings is copied too. A transformers model's
    ``config`` takes on the ``quantization_config`` of the folder that it was last saved to or
    loaded from, so ``model.config.save_pretrained`` does not spoil that folder. The saved config
    has ``tie_word_embeddings: false`` if none of its ties is left.

    Args:
        model: Any module. One of transformers' is saved with its configs, and transformers can
            load it without mirgemm.
        path: A folder, or a name that ends in ``.safetensors`` for a single file with no config.
    """
    target = Path(path)
    _save(model, target, single_file=target.suffix == ".safetensors" and not target.is_dir())


def save_pretrained(model: Any, arguments: Mapping[str, Any]) -> None:
    """Stands in for the method of transformers and diffusers, and takes its arguments by name.

    `max_shard_size`, `is_main_process`, `push_to_hub` and `variant` work as usual, but variants
    share one config, so float ones need another folder. A `state_dict` may have other values for
    the float tensors, such as averaged ones. Neither it nor a variant can be pushed.
    """
    for option, remedy in _REFUSED.items():
        if arguments.get(option):
            raise ValueError(f"mirgemm: a model with FP8 layers cannot take {option}: {remedy}")
    if not arguments.get("is_main_process", True):
        return
    folder, size = Path(arguments["save_directory"]), arguments.get("max_shard_size")
    state, variant = arguments.get("state_dict"), arguments.get("variant")
    if variant is not None and not re.fullmatch(r"[\w.-]+", variant):
        raise ValueError(f'mirgemm: variant must be a word such as "fp8", got {variant!r}')
    if (state is not None or variant) and arguments.get("push_to_hub"):
        raise ValueError(
            "mirgemm: a state_dict or a variant cannot be pushed: save it, and upload the folder"
        )
    _save(model, folder, shard_bytes=size and _bytes_of(size), state=state, variant=variant)
    if arguments.get("push_to_hub"):
        options = {**arguments, **arguments.get("kwargs", {})}
        given = {key: options[key] for key in _FOR_THE_HUB if key in options}
        model.push_to_hub(options.get("repo_id", folder.resolve().name), **given)


def _save(
    model: nn.Module,
    path: Path,
    *,
    single_file: bool = False,
    shard_bytes: int | None = None,
    state: Mapping[str, Tensor] | None = None,
    variant: str | None = None,
) -> None:
    require("save_checkpoint", "safetensors", "numpy")
    if not single_file and path.exists() and not path.is_dir():
        raise FileExistsError(f"mirgemm: {path} is neither a folder nor a .safetensors file")
    with unwrapped(model) as model:
        slots = [slot for slot in slots_of(model) if slot.names]
        _check_storable(slots)
        values = {} if state is None else _values_in(state, slots)
        stem = diffusers_models.stem_of(model)
        for_others = not single_file or is_weight_file(path, stem)
        export = Export(model, for_others=for_others)
        dialect, items = export.dialect, _items(model, slots, export, values)

        def check_config() -> None:
            """Raises if weights would be left beside a config that misdescribes them."""
            if not single_file:
                _check_other_variants(path, variant, dialect)
                hf.adapters.check_none_in(path, model)
            elif for_others:
                _check_config_beside(path, dialect)

        check_config()
        if single_file:
            with draft_for(path, single_file=True) as draft:
                dialect.write(items, draft, math.inf)
                draft.publish_file(check_config)
            return

        with draft_for(path, variant=variant) as draft:
            hf.models.copy_code(model, draft.folder)
            configs = hf.models.configs_of(model) or diffusers_models.configs_of(model)
            # Unless the model has a config, one that is there is the user's own.
            configs = configs or {CONFIG: Settings.read_optional(path / CONFIG).values}
            dialect.write(items, draft, shard_bytes)
            configs[CONFIG] = dialect.described(configs[CONFIG])
            for name, config in configs.items():
                draft.add_json(name, config)
            draft.publish_folder(stem, check_config)
        hf.models.note_format(model, configs[CONFIG])


def _items(
    model: nn.Module, slots: list[Slot], export: Export, values: Mapping[Slot, Tensor]
) -> Iterator[Item]:
    """A tied tensor is stored once, under its first name. `values` replace the model's own."""
    for slot in slots:
        if not _is_quantized(slot):
            module, attribute = slot.holders[0]
            with brought_back(module):
                tensor = values.get(slot, getattr(module, attribute))
            yield from export.float_items(slot.names[0], tensor)
    for name, module in model.named_modules():
        if isinstance(module, Fp8Module):
            with brought_back(module):
                items = export.fp8_items(name, module)
            yield from items


def _is_quantized(slot: Slot) -> bool:
    return any(isinstance(m, Fp8Module) and name in m._QUANTIZED for m, name in slot.holders)


def _is_empty(slot: Slot) -> bool:
    return slot.tensor.is_meta and not is_offloaded(slot.holders[0][0])


def _has_other_format(folder: Path, dialect: Dialect) -> bool:
    """Whether a folder's config has other programs read weights in another way than this."""
    config = Settings.read_optional(folder / CONFIG).values
    is_a_models = "model_type" in config or "_class_name" in config
    names_a_format = is_a_models or config != without_quantization(config)
    return names_a_format and config != json.loads(json.dumps(dialect.described(config)))


def _check_other_variants(folder: Path, variant: str | None, dialect: Dialect) -> None:
    if (others := other_variants(folder, variant)) and _has_other_format(folder, dialect):
        raise FileExistsError(
            f"mirgemm: {folder} holds {listed(others)} in another format, which would be misread, "
            "as all variants share one config: save to a folder of its own"
        )


def _check_config_beside(file: Path, dialect: Dialect) -> None:
    if _has_other_format(file.parent, dialect):
        raise FileExistsError(
            f"mirgemm: {file.with_name(CONFIG)} describes weights in another format, so "
            f"{file.name} would be misread: save to the folder, or under another name"
        )


def _check_storable(slots: list[Slot]) -> None:
    if empty := [slot.names[0] for slot in slots if _is_empty(slot)]:
        raise RuntimeError(f"mirgemm: meta tensors have no values to save: {listed(empty)}")
    for slot in slots:
        if slot.tensor.dtype not in DTYPES.values():
            raise RuntimeError(
                f"mirgemm: {slot.names[0]} is {slot.tensor.dtype}, which a checkpoint cannot hold"
            )


def _values_in(state: Mapping[str, Tensor], slots: list[Slot]) -> dict[Slot, Tensor]:
    """The float tensors of a state dict, such as averaged ones. Its FP8 layers are the model's."""
    given = {plain_name(name): tensor for name, tensor in state.items()}
    values, unfit = {}, []
    for slot in slots:
        tensors = [given.pop(name) for name in slot.names if name in given]
        # Those that have to agree: the names of a tie, and an FP8 layer with the model's.
        alike = [*tensors, slot.tensor] if _is_quantized(slot) else tensors
        if (
            not tensors
            or tensors[0].shape != slot.tensor.shape
            or not all(_same_bits(alike[0], other) for other in alike[1:])
        ):
            unfit.append(slot.names[0])
        elif not tensors[0].is_meta:  # as an offloaded model's own state is
            values[slot] = tensors[0]
    if unfit := [*given, *unfit]:
        raise ValueError(
            f"mirgemm: state_dict differs from the model's in {listed(unfit)}. Only the values of "
            "float tensors may: call load_state_dict first"
        )
    return values


def _same_bits(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.is_meta:
        return a.is_meta == b.is_meta
    a, b = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (a, b))
    return torch.equal(a, b)


def _bytes_of(size: int | str) -> int:
    if isinstance(size, int):
        return size
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])B", size.strip().upper())
    if found is None:
        raise ValueError(f'mirgemm: max_shard_size must be like 5000 or "5GB", got {size!r}')
    return int(float(found[1]) * 1000 ** " KMGT".index(found[2]))
