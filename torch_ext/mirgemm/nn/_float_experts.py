"""The float modules that ``Fp8Experts`` stands in for, and those that merely look like them.

transformers decorates the classes whose forward pass it can replace with its own products, and
notes on each instance how it differs from the usual. Going by that spares importing transformers.
Llama 4's class has no such notes, and goes by its name.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mirgemm._experts_op import GateLayout
from mirgemm.nn._gate import Gate
from mirgemm.nn._origins import defining_module
from mirgemm.nn._trainable import float_forward_of

STACKS = ("gate_up_proj", "down_proj")
UNGATED_STACKS = ("up_proj", "down_proj")
ANY_STACK = ("gate_up_proj", *UNGATED_STACKS)

_DECORATING_MODULE = "transformers.integrations.moe"
_LLAMA_4 = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts"


class Sizes(NamedTuple):
    num_experts: int
    hidden_dim: int
    intermediate_dim: int
    layout: GateLayout = "halves"

    def shape_of(self, stack: str) -> tuple[int, int, int]:
        """As ``[E, N, K]``."""
        e, h, i, _ = self
        return (e, h, i) if stack == "down_proj" else (e, i if stack == "up_proj" else 2 * i, h)

    def parts_of(self, stack: str) -> list[range]:
        """The rows of each matrix that an expert has in a stack. Interleaved ones count as one."""
        rows, i = self.shape_of(stack)[1], self.intermediate_dim
        is_halved = stack == "gate_up_proj" and self.layout == "halves"
        return [range(i), range(i, rows)] if is_halved else [range(rows)]


def stacks_experts(module: nn.Module) -> bool:
    """Whether a module holds the weights of several experts in one tensor, in whatever way."""
    stacks = [name for name, p in module.named_parameters(recurse=False) if _is_stack(p)]
    return bool(stacks) and ("down_proj" in stacks or type(module).__name__.endswith("Experts"))


def has_known_layout(module: nn.Module) -> bool:
    """Whether the functions below can tell where each of its experts' matrices lies."""
    notes = vars(module)
    is_usual = notes.get("is_concatenated", False) and not notes.get("is_transposed", True)
    is_described = is_usual or not any(oddities(module))
    return is_described and _has_matching_stacks(module)


def oddities(module: nn.Module) -> Iterator[str]:
    """How a module differs from what ``Fp8Experts`` can compute."""
    if defining_module(float_forward_of(module)) != _DECORATING_MODULE and not _is_llama_4(module):
        yield f"this {type(module).__name__} has a forward of its own"
        return
    if getattr(module, "has_post_expert_norm", False):
        yield "it normalizes each expert's result"
    if not _has_matching_stacks(module):
        yield "its weights are not [E, 2I, H] and [E, H, I]"
    if gate_of(module) is None:
        yield "it has a gating function of its own"


def is_plain(module: nn.Module) -> bool:
    """Whether it has none of the variations of gpt-oss, Llama 4 and their like."""
    return gate_of(module) == Gate() and not (is_transposed(module) or bias_names_of(module))


def is_transposed(module: nn.Module) -> bool:
    """Whether its stacks are ``[E, K, N]``."""
    return vars(module).get("is_transposed") or _is_llama_4(module)


def stacks_of(module: nn.Module) -> tuple[str, str]:
    return UNGATED_STACKS if _layout_of(module) == "none" else STACKS


def bias_names_of(module: nn.Module) -> list[str]:
    has_bias = getattr(module, "has_bias", False)
    return [f"{stack}_bias" for stack in stacks_of(module)] if has_bias else []


def sizes_of(module: nn.Module) -> Sizes:
    count, rows, cols = module.get_parameter("down_proj").shape
    hidden, intermediate = (cols, rows) if is_transposed(module) else (rows, cols)
    return Sizes(count, hidden, intermediate, _layout_of(module))


def activation_of(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """One that has none has SiLU within its gating function, or ``gate_of`` finds no gate."""
    activation: Callable[[Tensor], Tensor] | None = getattr(module, "act_fn", None)
    return nn.SiLU() if activation is None else activation


def gate_of(module: nn.Module) -> Gate | None:
    """None if it has a gating function that no ``Gate`` computes.

    Many of transformers' classes have their own, and nothing declares what it does. So it is run on
    a grid of values, beside each gate that the module's attributes suggest.
    """
    if (known := vars(module).get("_gate")) is not None:
        return Gate(*known)
    layout = _layout_of(module)
    # A private method, but nothing public tells whether a class has overridden it.
    own = getattr(module, "_apply_gate", None)
    source = defining_module(own) or ""
    if layout == "none" or (layout == "halves" and (own is None or source == _DECORATING_MODULE)):
        return Gate(layout)
    if own is None or not source.startswith("transformers."):
        return None

    limit = _number(module, "limit", "swiglu_limit")
    alpha = _number(module, "alpha", "swiglu_alpha") or 1.0
    gates = Gate(layout), Gate(layout, limit), Gate(layout, limit, alpha, up_offset=1.0)
    magnitudes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values)  # rows of one gate and one up, and then of two
    rows = torch.cat([pairs, pairs.roll(7, 0)], 1)
    with suppress(TypeError, RuntimeError):  # it may need other arguments, or the module's sizes
        expected, activation = own(rows.clone()), activation_of(module)
        for gate in gates:
            if torch.allclose(gate.apply(rows.clone(), activation), expected, rtol=1e-5, atol=1e-6):
                return gate
    return None


def _layout_of(module: nn.Module) -> GateLayout:
    notes: dict[str, Any] = vars(module)
    if "_gate" in notes:
        return Gate(*notes["_gate"]).layout
    if not notes.get("has_gate", True):
        return "none"
    return "halves" if notes.get("is_concatenated", True) else "interleaved"


def _is_llama_4(module: nn.Module) -> bool:
    return (defining_module(float_forward_of(module)), type(module).__name__) == _LLAMA_4


def _number(module: nn.Module, *names: str) -> float | None:
    """The first of these attributes that is a positive number."""
    values = (getattr(module, name, None) for name in names)
    return next((float(v) for v in values if isinstance(v, int | float) and v > 0), None)


def _has_matching_stacks(module: nn.Module) -> bool:
    names = stacks_of(module)
    if not all(_is_stack(getattr(module, name, None)) for name in names):
        return False
    stacks = (module.get_parameter(name) for name in names)
    shapes = [
        (e, k, n) if is_transposed(module) else (e, n, k) for e, n, k in map(Tensor.size, stacks)
    ]
    return shapes == [sizes_of(module).shape_of(name) for name in names]


def _is_stack(tensor: object) -> bool:
    if not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.dim() == 3 and tensor.numel() > 0
