"""Stops transformers' ``save_pretrained``, whose files would load as weights without scales.

There are two guards. A model that was converted as a whole refuses before it touches a file. A
layer that was put in by hand cannot reach its model, so it refuses once it is about to be saved.
"""

import copy
import inspect
import weakref
from typing import Any, NoReturn

from torch import nn

from mirgemm._fakes.checks import FP8_TYPES, fail
from mirgemm.nn._origins import MODELING_MODULE, is_transformers


def guard_saving(model: nn.Module) -> None:
    """Guards each of transformers' models that is, or lies in, this one and holds FP8 weights."""
    for module in model.modules():
        if is_transformers(module) and _holds_fp8(module):
            vars(module).setdefault("save_pretrained", _GuardedSave(module))


def refuse_if_saving() -> None:
    """Raises if ``save_pretrained`` is among the callers, unless it saves adapters alone."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == (MODELING_MODULE, "save_pretrained"):
            if not _saves_adapters(frame.f_locals["self"]):
                _refuse()
            return


class _GuardedSave:
    """One model's ``save_pretrained``. A strong reference would delay freeing its memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None or (_holds_fp8(model) and not _saves_adapters(model)):
            _refuse()
        return type(model).save_pretrained(model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_GuardedSave":
        model = self._model()
        return self if model is None else _GuardedSave(copy.deepcopy(model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle names nothing private, so it holds the plain method. The layers still refuse.
        return getattr, (self._model(), "save_pretrained")


def _holds_fp8(model: nn.Module) -> bool:
    return any(tensor.dtype in FP8_TYPES for tensor in model.state_dict().values())


def _saves_adapters(model: nn.Module) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def _refuse() -> NoReturn:
    fail(
        "save_pretrained cannot record how FP8 layers are scaled, so its files would load as wrong "
        "weights; use mirgemm.save_checkpoint(model, path), which transformers can load"
    )
