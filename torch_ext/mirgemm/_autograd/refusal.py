"""An operator that takes the place of a gradient which mirgemm lacks, and raises when it runs.

Raising in Python would stop ``torch.compile`` as it traces the backward pass, even for a model that
never runs one.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mirgemm._library import library, ops


def _refuse(incoming: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise RuntimeError(f"mirgemm: {message}")


def _fake(incoming: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    return incoming.new_empty(shape, dtype=dtype)


# Depending on the incoming gradient keeps a compiler from moving the call to the forward pass.
library.define("_refuse(Tensor incoming, SymInt[] shape, ScalarType dtype, str message) -> Tensor")
library.impl("_refuse", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::_refuse", _fake, lib=library)

refuse: Callable[[Tensor, Sequence[int], torch.dtype, str], Tensor] = ops._refuse.default
