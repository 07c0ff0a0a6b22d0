"""Calls described without data, to be made on real, meta and fake tensors alike."""

from typing import NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.data import F32, arrange


class Sketch(NamedTuple):
    """Stands for a tensor argument."""

    shape: tuple
    dtype: torch.dtype = F32
    layout: str = "contiguous"

    def on(self, device):
        zero = torch.zeros(self.dtype.itemsize, dtype=torch.uint8, device=device).view(self.dtype)
        tensor = zero[0].expand(self.shape)
        # An oversized tensor stays one repeated element.
        return tensor if tensor.numel() > 2**24 else arrange(tensor, self.layout)


def _outcome(operator, arguments):
    try:
        results = operator(**arguments)
    except RuntimeError as error:
        return str(error)
    results = tree_leaves(results)
    devices = {value.device for value in tree_leaves(arguments) if torch.is_tensor(value)}
    assert {result.device for result in results} == devices
    return [(tuple(result.shape), result.dtype, result.stride()) for result in results]


def _with_tensors(arguments, make):
    return tree_map_only(Sketch, make, arguments, is_leaf=lambda value: isinstance(value, Sketch))


def agreed_outcome(name, arguments, device):
    """Makes a call all three ways, and returns its error message or its results' metadata."""
    operator = getattr(torch.ops.mirgemm, name)
    real = _with_tensors(arguments, lambda sketch: sketch.on(device))
    outcome = _outcome(operator, real)

    meta = _with_tensors(arguments, lambda sketch: sketch.on("meta"))
    assert _outcome(operator, meta) == outcome

    mode = FakeTensorMode()
    fake = tree_map_only(torch.Tensor, mode.from_tensor, real)
    with mode:
        assert _outcome(operator, fake) == outcome
    return outcome
