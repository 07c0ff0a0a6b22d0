"""Writes a model as a checkpoint."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mirgemm._checkpoint import experts, hf_models, hf_names, linear, ties
from mirgemm._checkpoint.errors import listed, require
from mirgemm._checkpoint.files import CONFIG, DTYPES
from mirgemm._checkpoint.formats import without_quantization
from mirgemm._checkpoint.packing import Dialect, Packed, dialect_for, warn_of_partial_blocks
from mirgemm._checkpoint.settings import Settings
from mirgemm._checkpoint.slots import Slot, slots_of
from mirgemm._checkpoint.wrappers import unwrapped
from mirgemm._checkpoint.writer import draft_for, is_weight_file
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._float_layers import linear_class
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module


def save_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a model so that ``load_checkpoint`` restores it bit for bit.

    A checkpoint that is at ``path`` already is replaced only once the new one is whole. Other files
    in its folder stay.

    Args:
        model: Any module. One of transformers' is saved with its configs, and transformers can
            load it without mirgemm.
        path: A folder, or a name that ends in ``.safetensors`` for a single file with no config.
    """
    require("save_checkpoint", "safetensors", "numpy")
    with unwrapped(model) as plain:
        _save(plain, Path(path))


def _save(model: nn.Module, path: Path) -> None:
    single_file = path.suffix == ".safetensors" and not path.is_dir()
    if not single_file and path.exists() and not path.is_dir():
        raise FileExistsError(f"mirgemm: {path} is neither a folder nor a .safetensors file")

    slots = [slot for slot in slots_of(model) if slot.names]
    _check_storable(slots)
    weights = _fp8_weights(model)
    dialect = dialect_for(
        {packed.layer: packed.recipe() for packed in weights},
        [name for name, module in model.named_modules() if _is_float_layer(module)],
        has_conv1d=any(packed.layout.transposed for packed in weights),
        has_tied=ties.still_ties(model, (packed.layer for packed in weights)),
        has_block_experts=any(
            isinstance(module, Fp8Experts) and module._form() == "block"
            for module in model.modules()
        ),
    )

    if single_file:
        configs = {CONFIG: _config_beside(path, dialect)}
    else:  # unless the model has a config, one that is there is the user's own
        configs = hf_models.configs_of(model) or {
            CONFIG: Settings.read_optional(path / CONFIG).values
        }
    if "model_type" in configs[CONFIG]:
        warn_of_partial_blocks((p.layer, p.weight.shape, p.layout.scheme.w_block) for p in weights)
        experts.warn_of_unstacked(
            model, (name for name, each in model.named_modules() if isinstance(each, Fp8Experts))
        )

    with draft_for(path) as draft:
        dialect.write([*_plain_tensors(slots), *weights], draft, sharded=not single_file)
        if single_file:
            draft.publish_file()
            return
        for name, values in configs.items():
            draft.add_json(name, dialect.described(values) if name == CONFIG else values)
        draft.publish_folder()


def _config_beside(file: Path, dialect: Dialect) -> dict[str, Any]:
    """The config by which other programs would read a single file. Raises if it would mislead."""
    if not is_weight_file(file):
        return {}
    config = Settings.read_optional(file.with_name(CONFIG)).values
    names_a_format = "model_type" in config or config != without_quantization(config)
    if names_a_format and config != json.loads(json.dumps(dialect.described(config))):
        raise FileExistsError(
            f"mirgemm: {file.with_name(CONFIG)} describes weights in another format, so "
            f"{file.name} would be misread: save to the folder, or under another name"
        )
    return config


def _check_storable(slots: list[Slot]) -> None:
    if empty := [slot.names[0] for slot in slots if slot.tensor.is_meta]:
        raise RuntimeError(f"mirgemm: meta tensors have no values to save: {listed(empty)}")
    for slot in slots:
        if slot.tensor.dtype not in DTYPES.values():
            raise RuntimeError(
                f"mirgemm: {slot.names[0]} is {slot.tensor.dtype}, which a checkpoint cannot hold"
            )


def _is_float_layer(module: nn.Module) -> bool:
    """transformers takes such a layer for an FP8 one, unless the config names it."""
    is_layer = linear_class(module) is not None or stacks_experts(module)
    return is_layer and not isinstance(module, Fp8Module)


def _fp8_weights(model: nn.Module) -> list[Packed]:
    # An Fp8Linear does not know if it was a Conv1D, whose weight transformers wants as [K, N].
    conv1d = {name for name, twin in hf_models.float_twins(model) if linear.is_conv1d(twin)}
    weights, projections = [], hf_names.projections_of(model)
    for name, module in model.named_modules():
        if isinstance(module, Fp8Linear):
            weights.append(linear.pack(name, module, transposed=name in conv1d))
        elif isinstance(module, Fp8Experts):
            weights += experts.pack(model, name, module, name, projections.get(name))
        elif isinstance(module, Fp8Module):  # or its scheme would be lost without a word
            raise RuntimeError(f"mirgemm: {name} is a {type(module).__name__}, which has no format")
    return weights


def _plain_tensors(slots: list[Slot]) -> list[tuple[str, Tensor]]:
    """A tied tensor is stored once, under its first name."""

    def is_packed(slot: Slot) -> bool:
        return any(isinstance(m, Fp8Module) and name in m._QUANTIZED for m, name in slot.holders)

    return [(slot.names[0], slot.tensor) for slot in slots if not is_packed(slot)]
