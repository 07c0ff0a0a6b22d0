"""What swapping a layer for an FP8 one takes, whatever its kind.

Each kind has a `claim`, which takes its entries and slots and gives swaps, and a `pack`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from mirgemm._checkpoint.contents import Entry, Fp8Weight
from mirgemm._checkpoint.files import Stored
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.slots import Slot
from mirgemm._torch_private import has_hooks, member_names
from mirgemm.nn._float_experts import bias_names_of, oddities, stacks_experts, stacks_of
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._report import Swapped
from mirgemm.nn._scheme import Recipe


class Source(Protocol):
    """The checked tensors of one layer, still in their files."""

    def build(self, old: nn.Module, device: torch.device) -> Fp8Module:
        """Reads them into a new layer, which takes from the old one what else it needs."""


@dataclass(frozen=True)
class Swap:
    """A layer that is to be FP8. It goes by name, so that its float weights are freed at once."""

    name: str
    source: Source
    aliases: Sequence[str] = ()  # its other names

    def run(self, model: nn.Module, meta_device: torch.device) -> Swapped:
        old = model.get_submodule(self.name)
        weight = _weight_of(old)
        new = self.source.build(old, meta_device if weight.is_meta else weight.device)
        new._float_dtype = weight.dtype
        if isinstance(old, Fp8Module):
            _update(old, new)
        else:
            for name in self.name, *self.aliases:
                model.set_submodule(name, new.train(old.training))
        return Swapped.of(new, weight.dtype)


def release(
    model: nn.Module, name: str, kind: type[Fp8Module], slots: dict[str, Slot]
) -> list[str]:
    """Drops the slots that a swap replaces, under each of the layer's names. Returns its others."""
    layer, names = model.get_submodule(name), set()
    for attribute in kind._QUANTIZED:
        slot = slots.get(member(name, attribute))
        for alias in slot.names if slot else ():
            if model.get_submodule(holder := alias.rpartition(".")[0]) is layer:
                del slots[alias]
                names.add(holder)
    return sorted(names - {name})


def is_bare(layer: nn.Module) -> bool:
    """Whether a swap would lose nothing that this very layer was given, such as hooks."""
    if "forward" in vars(layer) or has_hooks(layer):
        return False
    if stacks_experts(layer) and any(oddities(layer)):
        return False
    return member_names(layer) <= {
        "weight",
        "bias",
        "act_fn",
        *stacks_of(layer),
        *bias_names_of(layer),
    }


def reason_to_leave(obstacle: str | None, entry: Entry | None, recipe: Recipe | None) -> str:
    if isinstance(entry, Fp8Weight):
        return f"{obstacle}, so it was dequantized"
    if entry is None or (obstacle and recipe):
        return obstacle or "its weight is stored under another name"
    return f"it is stored as {entry.dtype}"


def float_for_fp8(stored: Stored) -> RuntimeError:
    return stored.fault(
        f"is a plain {stored.dtype} tensor, but the model's layer is FP8: "
        "load the checkpoint first, and then call quantize_model"
    )


@contextmanager
def trying_out(weight: Fp8Weight) -> Iterator[None]:
    """For a product on the meta device, in which the operator checks the weight's scheme."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).removeprefix("mirgemm: ")
        raise weight.values.fault(f"has a scheme that cannot be run: {reason}") from None


def _weight_of(layer: nn.Module) -> nn.Parameter:
    """A bias has one dimension, and may have another dtype."""
    return max(layer.parameters(recurse=False), key=lambda parameter: parameter.dim())


@torch.no_grad()
def _update(old: Fp8Module, new: Fp8Module) -> None:
    """Keeps the layer and, if the new tensors fit, its storage, which graphs may have captured."""

    def outline(layer: Fp8Module) -> object:
        tensors = layer._quantized_tensors().items()
        return layer._scheme, {name: (t.shape, t.dtype, t.device) for name, t in tensors}

    stored = new._quantized_tensors()
    if outline(old) == outline(new):
        for name, tensor in old._quantized_tensors().items():
            tensor.copy_(stored[name])
    else:
        old._scheme = new._scheme
        for name in old._QUANTIZED:
            setattr(old, name, stored.get(name))
