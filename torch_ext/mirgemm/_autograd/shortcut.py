"""Takes eager calls that need no gradient past the autograd kernel.

That kernel is Python, and entering it costs more than all the rest of a small call. One in C++
would be cheap, but the stable ABI can neither ask whether a tensor requires grad nor redispatch.
So the objects in ``torch.ops.mirgemm`` ask, and send such a call to the operator's twin in
``torch.ops._mirgemm``, which has the same schema and kernels but no autograd. This is only ever a
saving: a call that is in any doubt, or that comes another way, meets the autograd kernel.

Nor can the stable ABI throw ``torch.OutOfMemoryError``, so these objects also raise that.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import is_grad_enabled
from torch.overrides import has_torch_function, has_torch_function_unary

from mirgemm._autograd import forward_mode
from mirgemm._library import Operator, flat_values, tensor_lists
from mirgemm._torch_private import (
    TRACING_KEYS,
    direct_call,
    dual_level,
    keep_from_dynamo,
    schema_of,
)

_twins = torch.library.Library("_mirgemm", "IMPL")

_ALLOCATION_FAILED = "mirgemm: could not allocate"

# Whatever traces or transforms a call must see the real operator. At its keys the twin hands the
# call back, so that the dispatcher does for free what would take Python several checks. The last
# key stands for every device but CPU and CUDA.
_HANDED_BACK = (*TRACING_KEYS, "CompositeExplicitAutograd")


def _make_call(twin: Operator, ordinary: Callable[..., object]) -> Callable[..., object]:
    # This entry does not search for __torch_function__ again, which pays for the checks below.
    direct = direct_call(twin)
    tensors = {entry.name for entry in schema_of(twin).arguments if "Tensor" in str(entry.type)}
    has_lists = bool(tensor_lists(twin))

    # One flat function, as each helper would add a tenth of a microsecond.
    def call(self: object, /, *args: object, **kwargs: object) -> object:
        try:
            values = flat_values((*args, *kwargs.values())) if has_lists else args
            # Tangents flow under no_grad too.
            if dual_level() >= 0 or has_torch_function(values):
                return ordinary(self, *args, **kwargs)
            if forward_mode.was_traced and forward_mode.may_have_tangents(
                *values, *kwargs.values()
            ):
                return ordinary(self, *args, **kwargs)
            if with_grad := is_grad_enabled():
                for value in values:
                    if value is not None and getattr(value, "requires_grad", False):
                        return ordinary(self, *args, **kwargs)
            if not kwargs:
                return direct(*args)
            for name in kwargs:
                if name in tensors and (
                    has_torch_function_unary(value := kwargs[name])
                    or (with_grad and getattr(value, "requires_grad", False))
                ):
                    return ordinary(self, *args, **kwargs)
            return direct(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is RuntimeError and str(error).startswith(_ALLOCATION_FAILED):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    # Where Dynamo has left a caller to run eagerly, it would try to compile this frame instead.
    keep_from_dynamo(call)
    return call


def install(operator: Operator) -> None:
    """Gives the shortcut to an operator that has a twin, and no other overload."""
    packet = operator.overloadpacket
    twins = getattr(torch.ops._mirgemm, packet.__name__, None)
    if twins is None or packet.overloads() != ["default"]:
        return
    _twins.impl(twins.default, torch.library.fallthrough_kernel, "Autograd")
    for key in _HANDED_BACK:
        _twins.impl(twins.default, partial(type(operator).__call__, operator), key)

    for target in (operator, packet):
        # Replacing __call__ adds no Python frame, where wrapping it would.
        base = type(target)
        members = {"__call__": _make_call(twins.default, base.__call__)}
        target.__class__ = type(base.__name__, (base,), members)
