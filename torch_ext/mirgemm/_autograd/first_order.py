"""Refuses ``create_graph=True`` for an autograd function that has no second derivative.

``once_differentiable`` would drop terms silently if the incoming gradient is a constant.
"""

import torch
from torch import Tensor

from mirgemm._autograd.kernel import Call, Derivative, TensorType
from mirgemm._fakes.checks import fail
from mirgemm._library import library, ops


def refuse_double_backward() -> None:
    """To be called in a backward pass."""
    if torch.is_grad_enabled():
        fail(
            "a layer that trains in FP8 has no second derivative, so create_graph must be False; "
            "put the layer in enable_fp8_training's skip"
        )


def guard_of(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """Under Dynamo, an empty tensor for the function to take, and to return a gradient for.

    Dynamo traces a function's backward pass once, with gradients off, which loses its check. This
    tensor's own backward pass makes the check instead. A compiler drops it as dead code.
    """
    return ops._guard.default(x, weight, bias) if torch.compiler.is_dynamo_compiling() else None


def _guard(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x.new_empty(0)


def _no_gradient(call: Call, grad: Tensor, result: TensorType) -> None:
    refuse_double_backward()


def _empty_tangent(call: Call, tangent: Tensor, result: TensorType) -> Tensor:
    return tangent.new_empty(0, dtype=result.dtype)


library.define("_guard(Tensor x, Tensor? weight, Tensor? bias) -> Tensor")
library.impl("_guard", _guard, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::_guard", _guard, lib=library)

OF_GUARD = dict.fromkeys(("x", "weight", "bias"), Derivative(_no_gradient, _empty_tangent))
