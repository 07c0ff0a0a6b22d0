"""A layer's product, on tensors that are passed in."""

import torch
from torch import Tensor

from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, fail
from mirgemm._fusing import fusing_fp8_mm
from mirgemm._ops import fp8_mm
from mirgemm.nn._scheme import Scheme


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    scheme: Scheme,
) -> Tensor:
    product = fusing_fp8_mm if is_fusing() else fp8_mm
    return product(autocast_input(x), weight, input_scale, weight_scale, bias, **scheme.keywords())


def refuse_fp8(name: str, x: Tensor) -> None:
    """A module's input comes with no scale, so an FP8 one is the work of a stray cast."""
    if x.dtype in FP8_TYPES:
        fail(
            f"{name} must be bfloat16, float16 or float32, got {x.dtype}; a cast such as "
            "x.to(next(model.parameters()).dtype) or x.to(model.dtype) picks up the dtype of an "
            "FP8 weight, so name a float dtype instead"
        )


def autocast_input(x: Tensor) -> Tensor:
    """What autocast would give ``nn.Linear``."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype in FLOAT_TYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


def is_fusing() -> bool:
    # An exported program outlives this release, so it may name no private operator.
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


# In PyTorch 2.11, Dynamo takes is_exporting() to be True under torch.compile too. This mark has it
# run the call instead. assume_constant_result sets the same, but would import Dynamo.
vars(is_exporting)["_dynamo_marked_constant"] = True
