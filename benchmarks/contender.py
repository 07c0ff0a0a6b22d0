"""What the runner needs to know about anything that it times."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch

# Returns a tensor or a tuple of tensors.
Call: TypeAlias = Callable[[], Any]


class OnDevice(Protocol):
    """A case's operands, of whatever kind its suite's contenders take."""

    device: torch.device


@dataclass(frozen=True)
class Work:
    """A contender's calls for one case, and how to judge what they return."""

    calls: Sequence[Call]  # one for each copy of the weight
    error_of: Callable[[Any], float]
    error_bound: float
    bytes_moved: int | None = None  # given where speed means bytes per second
    kernel: str | None = None
    estimated_cycles: float | None = None
    # The calls are made inside this, which is entered once for many of them.
    context: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Any], Work]
    is_peer: bool = False  # a peer may refuse a case or get it wrong without failing the run
    is_choice: bool = False  # of the forced candidates, the one that the planner picks

    def warm_up(self, operands: OnDevice) -> Work:
        """Prepares the calls and makes one, which raises if the contender refuses the case."""
        work = self.prepare(operands)
        with work.context():
            work.calls[0]()
        return work

    def apart(self) -> "Contender":
        """The same, with a tiny elementwise kernel before each call, and timed with it."""

        def prepare(operands: OnDevice) -> Work:
            work = self.prepare(operands)
            spacer = torch.zeros(1, device=operands.device)
            return replace(work, calls=[partial(_after, spacer, call) for call in work.calls])

        return replace(self, prepare=prepare)


def _after(spacer: torch.Tensor, call: Call) -> Any:
    spacer.neg_()
    return call()
