"""All that a trace has assumed of a module. It refers to no module or tensor, only to names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mirgemm._torch_private import CHILDREN, has_forward_hooks

_MISSING = object()
_PLAIN_TENSORS = Tensor, nn.Parameter


class TensorFact(NamedTuple):
    table: str
    name: str
    position: int  # among the trace's inputs
    dtype: torch.dtype
    shape: torch.Size


@dataclass
class Facts:
    kind: type[nn.Module]
    methods: dict[str, object] = field(default_factory=dict)  # of its class
    attributes: dict[str, object] = field(default_factory=dict)
    tensors: list[TensorFact] = field(default_factory=list)
    absent: list[tuple[str, str]] = field(default_factory=list)  # tables and names that hold None
    children: dict[str, "Facts"] = field(default_factory=dict)
    order: list[str] | None = None  # of all its children, if it was iterated over

    def gather(self, module: Any, inputs: list[Any]) -> bool:
        """Whether they hold, with no hook to run. If so, it has put the tensors into ``inputs``."""
        if type(module) is not self.kind or module.training or has_forward_hooks(module):
            return False
        state = module.__dict__
        for name, method in self.methods.items():
            if name in state or getattr(self.kind, name) is not method:
                return False
        for name, value in self.attributes.items():
            found = state.get(name, _MISSING)
            if found is not value and (type(found) is not type(value) or found != value):
                return False
        for table, name, position, dtype, shape in self.tensors:
            tensor = inputs[position] = state[table].get(name)
            if type(tensor) not in _PLAIN_TENSORS or tensor.dtype != dtype or tensor.shape != shape:
                return False
        for table, name in self.absent:
            if state[table].get(name, _MISSING) is not None:
                return False
        children = state[CHILDREN]
        for name, facts in self.children.items():
            if not facts.gather(children.get(name), inputs):
                return False
        return self.order is None or self.order == list(children)
