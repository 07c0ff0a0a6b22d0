"""Sends a module's calls to a plan when that is safe, and else to its own forward.

It takes the place that ``Module.compile`` does, outside of hooks and ``forward``. So the module
keeps its class and its ``forward``, and whatever inspects, wraps or traces those finds no change.

A module is fused if its ``forward`` only does arithmetic on one input, and while it and its parts
are as they were converted. One that reads a shape or a global, or stores something, is not. A
``deepcopy`` is fused too, and a pickle is not.
"""

import contextlib
import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from mirgemm._eager.plans import Plan, plan_for
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._torch_private import (
    DIVERTED_CALL,
    REPLICATE,
    call_with_hooks,
    count_dispatch_modes,
    dual_level,
    dynamo_callback,
    has_global_forward_hooks,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_transforming,
    keep_from_dynamo,
)
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module

_ENTRIES = DIVERTED_CALL, REPLICATE, "__getstate__", "__deepcopy__"


def fuse_modules(model: nn.Module) -> None:
    """Diverts each module that has something to fuse, if the model has FP8 layers."""
    if any(isinstance(module, Fp8Module) for module in model.modules()):
        for module in model.modules():
            if not isinstance(module, Fp8Module):
                _divert(module)


class _Diversion:
    def __init__(self, module: nn.Module, width: int, plans: dict[torch.dtype, Plan | None]):
        self.module = weakref.ref(module)  # a cycle would delay freeing its memory
        self.width, self.plans = (width,), plans

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        # Under torch.compile, the first frame that Dynamo meets must be the module's own forward.
        if dynamo_callback() is None and len(args) == 1 and not kwargs and not module.training:
            x = args[0]
            if _is_plain_inference(x) and x.shape[-1:] == self.width:
                if x.dtype not in self.plans:
                    self.plans[x.dtype] = plan_for(module, x.dtype, *self.width)
                plan = self.plans[x.dtype]
                if plan is not None and (tensors := plan.check(module)) is not None:
                    return plan.function(x, *tensors)
        return call_with_hooks(module)(*args, **kwargs)

    def __bool__(self) -> bool:
        return False  # PEFT would otherwise take the module for a compiled one

    # A copy of the module's attributes must not hold these, as its calls would go to the original.

    def attach(self) -> None:
        entries = self, self._replicate, self._state, self._deep_copy
        vars(self.module()).update(zip(_ENTRIES, entries, strict=True))

    def _replicate(self) -> Any:
        module = self.module()
        replica = getattr(type(module), REPLICATE)(module)
        _detach(vars(replica))
        return replica

    def _state(self) -> dict[str, Any]:
        kind: Any = type(module := self.module())
        state: dict[str, Any] = kind.__getstate__(module)
        _detach(state)
        return state

    def _deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        module: Any = self.module()
        _detach(vars(module))
        try:
            clone: nn.Module = copy.deepcopy(module, memo)
        finally:
            self.attach()
        _divert(clone)
        return clone


with contextlib.suppress(AttributeError):
    keep_from_dynamo(_Diversion.__call__, and_callees=False)


def _is_plain_inference(x: object) -> bool:
    """Whether nothing needs a gradient, changes dtypes, or watches the calls."""
    if type(x) is not Tensor or x.dtype not in FLOAT_TYPES or x.is_nested:
        return False
    return not (
        torch.is_grad_enabled()
        or dual_level() >= 0
        or is_any_autocast_enabled()
        or has_global_forward_hooks()
        or has_torch_function_unary(x)
        or count_dispatch_modes()
        or is_transforming()
        or is_jit_tracing()
    )


def _divert(module: nn.Module) -> None:
    if isinstance(vars(module).get(DIVERTED_CALL), _Diversion):
        _detach(vars(module))
    if not _is_copied_as_usual(module) or not vars(module).keys().isdisjoint(_ENTRIES):
        return
    for dtype, width in _likely_inputs(module):
        if plan := plan_for(module, dtype, width):
            _Diversion(module, width, {dtype: plan}).attach()
            return


def _detach(state: dict[str, Any]) -> None:
    for name in _ENTRIES:
        state.pop(name, None)


def _is_copied_as_usual(module: nn.Module) -> bool:
    names = "__reduce__", "__reduce_ex__", "__getstate__", "__copy__"
    return all(getattr(type(module), n, None) is getattr(nn.Module, n, None) for n in names)


def _likely_inputs(module: nn.Module) -> set[tuple[torch.dtype, int]]:
    """The dtypes and widths that its layers or its own weight are made for."""
    layers = (layer for layer in module.modules() if type(layer) is Fp8Linear)
    own = (each for each in module.parameters(recurse=False) if type(each) is nn.Parameter)
    return {
        *((layer._float_dtype, layer.in_features) for layer in layers),
        *((weight.dtype, len(weight)) for weight in own if weight.dim() == 1),
    }
