"""Recognises a checkpoint's format. Each module here knows one family of them."""

from typing import Any

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.files import CONFIG, Files
from mirgemm._checkpoint.formats import (
    comfyui,
    compressed_tensors,
    fbgemm,
    fp8,
    modelopt,
    own,
    torchao,
    unscaled,
)
from mirgemm._checkpoint.formats.base import Format
from mirgemm._checkpoint.settings import Settings

_BY_METHOD = {
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "modelopt": modelopt.read,
}
_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name
# What stands in a config's place of a format, so that loaders refuse the folder. These have no
# method, as transformers skips one that it does not know.
_UNFINISHED = {"mirgemm": "a save into this folder has not finished: save the model again"}
ADAPTED: dict[str, object] = {
    "mirgemm": "the model was saved with PEFT's layers in it, so only load_checkpoint restores it, "
    "into a model with the same adapters. Merge them to save a model that others load"
}


def recognise(files: Files) -> Format:
    # What a file says of itself comes first: the config beside it may belong to another.
    if found := own.read(files) or comfyui.read(files) or torchao.read(files):
        return found
    check_loadable(files.settings(CONFIG))
    config = _quantization_config(files.settings(CONFIG))
    if config is None or "quant_method" not in config:
        side_file = files.settings(modelopt.SIDE_FILE)
        if side_file.values:
            return modelopt.read(side_file)
    if config is None:
        return unscaled.read(files)
    method = config.choice("quant_method", (*fp8.METHODS, *_BY_METHOD))
    return fp8.read(config, files) if method in fp8.METHODS else _BY_METHOD[method](config)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """A model's config, less any format in it or in the configs of its parts."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def unfinished(config: dict[str, Any]) -> dict[str, Any]:
    """A model's config as no loader takes it."""
    return {**without_quantization(config), _KEYS[0]: _UNFINISHED}


def check_loadable(config: Settings) -> None:
    if config.values.get(_KEYS[0]) in (_UNFINISHED, ADAPTED):
        raise fault(config.file, config.section(_KEYS[0]).get("mirgemm", str))


def _quantization_config(config: Settings) -> Settings | None:
    for key in _KEYS:
        if key in config:
            return config.section(key)
    return _quantization_config(config.section("text_config")) if "text_config" in config else None
