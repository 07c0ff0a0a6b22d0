"""The model that a checkpoint's config describes, without its weights."""

import re

import torch
from torch import nn

from mirgemm._checkpoint import diffusers_models, hf
from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.files import CONFIG, Files
from mirgemm._checkpoint.formats import check_loadable
from mirgemm._checkpoint.settings import Settings

_LAYER_COUNT = re.compile(r"(num|n)_\w*(layers?|blocks)|\w*coder_layers|depth")
# Layers may share their weights, as in ALBERT, so this many pass whatever is stored.
_FEW_LAYERS = 1000


def skeleton_of(
    files: Files, dtype: torch.dtype | None = None, attn_implementation: str | None = None
) -> nn.Module:
    """One of transformers' or of diffusers', whose parameters are on the meta device."""
    config = files.settings(CONFIG)
    if not config.values:
        hf.adapters.check_not_alone(files.folder)
        raise fault(config.file, "is missing or empty, so there is no telling what model this is")
    check_loadable(config)
    _check_depth(config, len(files.tensors))
    if not diffusers_models.describes(config):
        return hf.models.skeleton_of(files, dtype, attn_implementation)
    if attn_implementation is not None:
        raise ValueError("mirgemm: attn_implementation is for transformers' models")
    return diffusers_models.skeleton_of(files, dtype)


def _check_depth(config: Settings, tensors: int) -> None:
    """Building a million layers would take an hour, before their tensors were found missing."""
    for key, value in config.values.items():
        if isinstance(value, dict):
            _check_depth(config.section(key), tensors)
        elif (
            _LAYER_COUNT.fullmatch(key) and type(value) is int and value > max(tensors, _FEW_LAYERS)
        ):
            raise config.wrong(key, f"a count of layers that {tensors} stored tensors can fill")
