"""The places in a model that a checkpoint fills."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mirgemm._facades import stored_of


@dataclass(eq=False)
class Slot:
    """A parameter or a buffer. A tied one has several names and holders."""

    tensor: Tensor
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # in the state dict, so maybe none

    @torch.no_grad()
    def fill(self, values: Tensor, device: torch.device) -> None:
        """Writes in place. A meta tensor is replaced, by one on `device` that is tied as it was."""
        if not self.tensor.is_meta:
            self.tensor.copy_(values)
            return
        tensor = torch.empty_like(self.tensor, device=device).copy_(values)
        if isinstance(self.tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        for module, attribute in self.holders:
            setattr(module, attribute, tensor)


def slots_of(model: nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for module in model.modules():
        for attribute, shown in _own_tensors(module):
            tensor = stored_of(shown)
            slots.setdefault(id(tensor), Slot(tensor)).holders.append((module, attribute))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in slots:
            raise RuntimeError(
                f"mirgemm: the model's state has {name}, which is neither a parameter nor a buffer"
            )
        if type(tensor).__name__ == "DTensor":  # by name, as the import takes a second
            raise RuntimeError(
                f"mirgemm: {name} is a DTensor: load and save a model before it is parallelized"
            )
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError(f"mirgemm: {name} has no shape yet: run the lazy module once")
        slots[id(tensor)].names.append(name)
    return list(slots.values())


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
