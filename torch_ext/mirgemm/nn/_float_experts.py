"""The float modules that ``Fp8Experts`` stands in for, and those that merely look like them.

transformers decorates the classes whose forward pass it can replace with its own products, and
notes on each instance how it differs from the usual. Going by that spares importing transformers.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from mirgemm.nn._origins import defining_module
from mirgemm.nn._trainable import float_forward_of

STACKS = ("gate_up_proj", "down_proj")

_DECORATING_MODULE = "transformers.integrations.moe"


class Sizes(NamedTuple):
    num_experts: int
    hidden_dim: int
    intermediate_dim: int

    def shape_of(self, stack: str) -> tuple[int, int, int]:
        e, h, i = self
        return (e, h, i) if stack == "down_proj" else (e, 2 * i, h)

    def parts_of(self, stack: str) -> list[range]:
        """The rows of each matrix that an expert has in a stack."""
        _, h, i = self
        return [range(h)] if stack == "down_proj" else [range(i), range(i, 2 * i)]


def stacks_experts(module: nn.Module) -> bool:
    """Whether a module holds the weights of several experts in one tensor, in whatever way."""
    stacks = [name for name, p in module.named_parameters(recurse=False) if _is_stack(p)]
    return bool(stacks) and ("down_proj" in stacks or type(module).__name__.endswith("Experts"))


def has_usual_layout(module: nn.Module) -> bool:
    """Whether its stacks are known to be ``[E, N, K]``, with gate before up."""
    notes = vars(module)
    return notes.get("is_concatenated", False) and not notes.get("is_transposed", True)


def oddities(module: nn.Module) -> Iterator[str]:
    """How a module differs from what ``Fp8Experts`` computes."""
    if defining_module(float_forward_of(module)) != _DECORATING_MODULE:
        yield f"this {type(module).__name__} has a forward of its own"
        return
    if not module.has_gate:
        yield "it has no gate"
    if module.has_bias:
        yield "it has biases"
    if not has_usual_layout(module):
        yield "its weights are transposed or interleaved"
    # A private method, but nothing public tells whether a class has overridden it.
    if defining_module(module._apply_gate) != _DECORATING_MODULE:
        yield "it has a gating function of its own"
    if getattr(module, "has_post_expert_norm", False):
        yield "it normalizes each expert's result"
    if not _has_matching_stacks(module):
        yield "its weights are not [E, 2I, H] and [E, H, I]"


def sizes_of(module: nn.Module) -> Sizes:
    return Sizes(*module.get_parameter("down_proj").shape)


def activation_of(module: nn.Module) -> Callable[[Tensor], Tensor]:
    activation: Callable[[Tensor], Tensor] = module.act_fn  # type: ignore[assignment]
    return activation


def _has_matching_stacks(module: nn.Module) -> bool:
    return all(_is_stack(getattr(module, name, None)) for name in STACKS) and all(
        module.get_parameter(name).shape == sizes_of(module).shape_of(name) for name in STACKS
    )


def _is_stack(tensor: object) -> bool:
    if not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.dim() == 3 and tensor.numel() > 0
