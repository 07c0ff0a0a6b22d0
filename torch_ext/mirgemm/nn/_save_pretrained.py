"""Makes ``save_pretrained`` write what ``save_checkpoint`` writes, for a model with FP8 layers.

transformers and diffusers would write the weights with no word of their scales, and then load them
as wrong floats. A quantizer's hook cannot mend that: it gives all shards one header, and has no
say in the tensors' names. And a layer that was put in by hand cannot reach its model. So the method
of their base classes is wrapped, once a process has an FP8 layer. Other models are saved as before.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from mirgemm.nn._origins import MODELING_MODULE

# The module and the name of each base class.
TRANSFORMERS = MODELING_MODULE, "PreTrainedModel"
DIFFUSERS = "diffusers.models.modeling_utils", "ModelMixin"

_wrapped: set[type] = set()


def take_over_saving() -> None:
    """Imports neither library."""
    if torch.compiler.is_dynamo_compiling():  # where slicing a ModuleList registers modules
        return
    _watch_for_models()
    for module, name in TRANSFORMERS, DIFFUSERS:
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and base not in _wrapped:
            _wrapped.add(base)
            base.save_pretrained = _diverted(base.save_pretrained)


@functools.cache
def _watch_for_models() -> None:
    """A library may be imported later. Building one of its models then registers modules."""
    register_module_module_registration_hook(lambda *_: take_over_saving())


def _diverted(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Both of these import this module.
        from mirgemm._checkpoint import hf, save
        from mirgemm.nn._module import Fp8Module

        has_fp8 = any(isinstance(module, Fp8Module) for module in model.modules())
        if not has_fp8 or hf.adapters.are_saved_alone(model):
            return original(model, *args, **kwargs)
        arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
        return save.save_pretrained(model, arguments)

    return save_pretrained
