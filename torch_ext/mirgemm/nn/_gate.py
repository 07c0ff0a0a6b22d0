"""What lies between an expert's two products."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from mirgemm._experts_op import GateLayout
from mirgemm._fused_ops import Activation
from mirgemm.nn._functional import needs_grad

# transformers' classes go by name, which spares importing it.
_TRANSFORMERS_ACTIVATIONS: dict[str, Activation] = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


class Gate(NamedTuple):
    """Fields are named for ``fp8_experts``' keywords."""

    layout: GateLayout = "halves"
    limit: float | None = None
    # As floats, these two would be traced as symbols at first, and every block compiled twice.
    alpha: float = 1
    up_offset: float = 0

    def apply(self, rows: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """What the operator computes from the first product's rows, for any activation."""
        if self.layout == "none":
            return activation(rows).to(rows.dtype)
        is_halved = self.layout == "halves"
        gate, up = rows.chunk(2, dim=-1) if is_halved else (rows[..., ::2], rows[..., 1::2])
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.up_offset != 0:
            up = up + self.up_offset
        if self.alpha != 1:
            gate, up = gate * self.alpha, up / self.alpha
        if getattr(activation, "inplace", False) and needs_grad(gate):
            gate = gate.clone()  # autograd lets nothing write to one of two views
        # Autocast runs some activations, and every sum, in float32.
        return (activation(gate) * up).to(rows.dtype)


def name_of(activation: Callable[[Tensor], Tensor]) -> Activation | None:
    """The operator's name for it, if it has one. A subclass could compute anything."""
    kind = type(activation)
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__)
    if kind is nn.SiLU or activation is nn.functional.silu:
        return "silu"
    if isinstance(activation, nn.GELU) and kind is nn.GELU:
        return "gelu" if activation.approximate == "none" else "gelu_tanh"
    return "gelu" if activation is nn.functional.gelu else None
