"""A product's ``act_quant``, as a step of its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mirgemm._ops import Block

_DEFAULT_GROUP = 128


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
