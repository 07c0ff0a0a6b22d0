"""A layer's product, on tensors that are passed in."""

import torch
from torch import Tensor

from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype
from mirgemm._fusing import fusing_fp8_mm
from mirgemm._ops import fp8_mm
from mirgemm._torch_private import mark_constant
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
    """A module's input comes with no scale."""
    if x.dtype in FP8_TYPES:
        check_dtype(name, x.dtype, FLOAT_TYPES)


def autocast_input(x: Tensor) -> Tensor:
    """What autocast would give ``nn.Linear``."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype in FLOAT_TYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


def is_fusing() -> bool:
    # An exported program outlives this release, so it may name no private operator.
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


@mark_constant  # or PyTorch 2.11's Dynamo would take it to be True under torch.compile too
def is_exporting() -> bool:
    return torch.compiler.is_exporting()
