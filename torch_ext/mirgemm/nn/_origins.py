"""Tells which models and functions are transformers' own, without importing it."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELING_MODULE = "transformers.modeling_utils"


def is_transformers(model: nn.Module) -> "TypeGuard[PreTrainedModel]":
    # No model can be one of its own before this is imported, so it never has to be.
    modeling = sys.modules.get(MODELING_MODULE)
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def defining_module(function: object) -> str | None:
    """Where a function's code was written. A decorator copies ``__module__``, but not this."""
    name: str | None = getattr(function, "__globals__", {}).get("__name__")
    return name


def is_conv1d(cls: type) -> bool:
    """Whether it is transformers' ``Conv1D``. Going by name spares importing transformers."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
