"""Finds out cheaply whether a call's tensors may carry forward-mode tangents.

``forward_ad.dual_level()`` leaves a mark that is quick to read. A graph that Dynamo has captured
enters forward mode with no such mark, and then only the tensors can tell, at a microsecond each.
Such a graph is traced before it runs, so they are asked only once a trace has met a tangent.
"""

from torch import Tensor
from torch.overrides import has_torch_function

from mirgemm._torch_private import (
    count_dispatch_modes,
    dual_level,
    is_below_autograd,
    is_tracing_pre_dispatch,
    is_transforming,
    unpack_dual,
)

# Whether this process may hold a graph that passes tangents to one of the operators.
was_traced = False


def note_tangents() -> None:
    """To be called whenever an operator gets a tangent."""
    global was_traced
    if count_dispatch_modes() and not is_transforming():
        was_traced = True


def may_have_tangents(*values: object) -> bool:
    """True wherever a transform, mode, tracer or subclass would see the tensors being asked."""
    if dual_level() >= 0 or is_transforming() or count_dispatch_modes():
        return True
    # Below autograd, and for inference tensors, there are none, and asking would raise.
    if not was_traced or is_below_autograd():
        return False
    if is_tracing_pre_dispatch() or has_torch_function(values):
        return True
    tensors = (value for value in values if isinstance(value, Tensor) and not value.is_inference())
    return any(unpack_dual(tensor, 0)[1] is not None for tensor in tensors)
