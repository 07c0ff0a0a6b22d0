"""A product's ``act_quant``, as a step of its own."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirgemm._ops import Block, quantize

_E4M3_MAX = 448.0
_SMALLEST_SCALE = 2.0**-126
_DEFAULT_GROUP = 128
_MANTISSA_BITS = 2**23 - 1


class Quantization(NamedTuple):
    """The arguments that a product's ``act_quant`` stands for in ``quantize``."""

    block: Block | None
    per_tensor: bool
    pow2: bool
    amax_limit: float | None

    @classmethod
    def of(cls, call: Mapping[str, Any]) -> "Quantization":
        block = None
        if call["act_quant"] == "group":
            block = 1, (call["x_block"] or call["w_block"] or [_DEFAULT_GROUP])[-1]
        return cls(block, call["act_quant"] == "tensor", call["act_pow2"], call["act_amax_limit"])

    def by_rows(self) -> dict[str, Any]:
        """The arguments of an operator that computes scales for each row alone."""
        return {"block": self.block, "pow2": self.pow2, "amax_limit": self.amax_limit}

    def in_aten(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``quantize`` to the bit, in plain operators that Inductor fuses with those around."""
        if not self._suits_aten(x):
            return quantize(x, **self._asdict())

        # With a group as a dimension, the reduction and the encoding share one loop, and so one
        # read of x. Given x's own shape, Inductor would run them as two kernels.
        values = (x.unflatten(-1, (-1, self.block[1])) if self.block else x).float()
        is_finite = values.abs() < math.inf
        scale = _stored(self._scale(values.abs().where(is_finite, 0.0).amax(-1, keepdim=True)))
        scaled = values * _inverse(scale)
        # A compiler may compute x twice, and round it only once. Triton's cast then saturates by
        # itself, and there a clamp would be over a quarter of the instructions.
        if self.amax_limit is not None or not x.is_cuda:
            scaled = scaled.clamp(-_E4M3_MAX, _E4M3_MAX)
        q = _stored(scaled.where(is_finite, math.nan).to(torch.float8_e4m3fn))
        return (q.flatten(-2), scale.squeeze(-1)) if self.block else (q, scale)

    def _suits_aten(self, x: Tensor) -> bool:
        # Before Hopper, Triton has no e4m3, or rounds twice on the way to it.
        if x.is_cuda and torch.cuda.get_device_capability(x.device) < (9, 0):
            return False
        if self.block and not is_certain(x.shape[-1] % self.block[1] == 0):
            return False
        return not self.per_tensor and is_certain(x.shape[-1] > 0)  # as amax demands

    def _scale(self, amax: Tensor) -> Tensor:
        if self.amax_limit is not None:
            amax = amax.clamp(max=min(self.amax_limit, torch.finfo(torch.float32).max))
        # Triton's float32 division is approximate. A float64 quotient, once rounded, is IEEE's.
        scale = (amax.double() / _E4M3_MAX).float().clamp(min=_SMALLEST_SCALE)
        if self.pow2:
            bits = (scale.view(torch.int32) + _MANTISSA_BITS) & ~_MANTISSA_BITS
            scale = bits.view(torch.float32)
        return scale


def _inverse(scale: Tensor) -> Tensor:
    return scale.double().reciprocal().float()


def _stored(tensor: Tensor) -> Tensor:
    """Makes Inductor give a new tensor one buffer, and not a copy for each product."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def is_certain(condition: bool) -> bool:
    """Whether a condition on sizes holds for all that a graph may get. Asking adds no guard."""
    # Imported late, as it loads SymPy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
