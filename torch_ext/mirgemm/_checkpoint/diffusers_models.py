"""diffusers' models, as its own `from_pretrained` builds and its `save_pretrained` describes them.

It has none of the formats that mirgemm writes, and refuses a config that names one.
"""

import json
import sys
from typing import Any

import torch
from torch import nn

from mirgemm._checkpoint.errors import fault, require
from mirgemm._checkpoint.files import CONFIG, DIFFUSERS_STEM, STEM, Files, largest_dtype
from mirgemm._checkpoint.formats import without_quantization
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._save_pretrained import DIFFUSERS

_CLASS = "_class_name"


def is_diffusers(model: nn.Module) -> bool:
    module, name = DIFFUSERS
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def describes(config: Settings) -> bool:
    """Whether a config is that of one of its models."""
    return _CLASS in config and "architectures" not in config


def stem_of(model: nn.Module) -> str:
    """What a model's library calls its weight files."""
    return DIFFUSERS_STEM if is_diffusers(model) else STEM


def configs_of(model: Any) -> dict[str, dict[str, Any]]:
    """The contents of a model's JSON files, by their names."""
    has_config = is_diffusers(model) and hasattr(model, "to_json_string")
    return {CONFIG: json.loads(model.to_json_string())} if has_config else {}


def dispatch_hints(model: Any) -> tuple[list[str], Any]:
    """As for transformers' models. These attributes are private too, and have no getters."""
    return list(model._no_split_modules or ()), model._skip_keys


def skeleton_of(files: Files, dtype: torch.dtype | None) -> nn.Module:
    """Its buffers have their values, as no checkpoint holds some, such as Wan's frequencies."""
    require("this checkpoint", "diffusers", "accelerate")
    import diffusers
    from accelerate import init_empty_weights

    config = files.settings(CONFIG)
    cls: Any = getattr(diffusers, config.get(_CLASS, str), None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        expected = f"a model class of diffusers {diffusers.__version__}"
        raise config.wrong(_CLASS, f"{expected} (no checkpoint's code is run)")
    try:
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            model: nn.Module = cls.from_config(without_quantization(config.values))
    except Exception as error:  # a bad value can raise anything, anywhere in a constructor
        reason = f"{type(error).__name__}: {error}"
        raise fault(config.file, f"diffusers cannot use it: {reason}") from error

    # Private, and the only word of which modules its own loader does not cast.
    in_float32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    state = model.state_dict(keep_vars=True)
    cast = {name: t for name, t in state.items() if in_float32.isdisjoint(name.split("."))}
    stored = (files.tensors.get(name) for name, _ in model.named_parameters() if name in cast)
    dtype = dtype or largest_dtype(filter(None, stored))
    for tensor in cast.values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model
