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
_UNFINISHED = {"mirgemm": "a save into this folder has not finished: save the model again"}


def recognise(files: Files) -> Format:
    # What a file says of itself comes first: the config beside it may belong to another.
    if found := own.read(files) or comfyui.read(files) or torchao.read(files):
        return found
    check_finished(files.settings(CONFIG))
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
    """A model's config, less whatever `recognise` would find in it."""
    kept = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without_quantization(kept["text_config"])
    return kept


def unfinished(config: dict[str, Any]) -> dict[str, Any]:
    """A model's config as no loader takes it. It has no method: transformers skips unknown ones."""
    return {**without_quantization(config), _KEYS[0]: _UNFINISHED}


def check_finished(config: Settings) -> None:
    if config.values.get(_KEYS[0]) == _UNFINISHED:
        raise fault(config.file, _UNFINISHED["mirgemm"])


def _quantization_config(config: Settings) -> Settings | None:
    for key in _KEYS:
        if key in config:
            return config.section(key)
    return _quantization_config(config.section("text_config")) if "text_config" in config else None
