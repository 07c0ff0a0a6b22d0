"""Sorts the rows of a mixture of experts by expert, and puts them back, all on their device.

A token has one row for each of its top-k choices. Nothing here adds floats in an order that
can change from run to run, in either pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm._fusing.quantization import is_certain
from mirgemm.nn._functional import needs_grad

# Up to here a launch costs more than the bytes that it could save.
_FEW_ROWS = 1024
# Up to these, PyTorch and Inductor sort by comparing. Above, each byte of the keys takes a pass.
_FEW_KEYS, _FEW_COMPILED_KEYS = 128, 512


class Routing(NamedTuple):
    order: Tensor  # for each sorted row, its place in the flattened top-k choices
    offsets: Tensor  # where each expert's rows end; those for no expert come after them all
    top_k: int

    @classmethod
    def of(cls, top_k_index: Tensor, num_experts: int) -> "Routing":
        keys = top_k_index.flatten()
        keys = keys.where((keys >= 0) & (keys < num_experts), num_experts)
        if not _are_few(keys):
            keys = keys.to(_narrowest_type(num_experts))
        keys, order = keys.sort(stable=True)
        experts = torch.arange(num_experts, dtype=keys.dtype, device=keys.device)
        offsets = torch.searchsorted(keys, experts, right=True, out_int32=True)
        return cls(order, offsets, top_k_index.shape[1])

    def spread(self, x: Tensor) -> Tensor:
        """From ``[tokens, K]`` to the sorted rows."""
        if _is_at_most(x, 1):
            return x.repeat(self.top_k, 1)
        if needs_grad(x):
            # The gradient of a gather adds atomically where an index repeats.
            return x.repeat_interleave(self.top_k, 0).index_select(0, self.order)
        return x.index_select(0, self.order // self.top_k)

    def collect(self, rows: Tensor) -> Tensor:
        """From the sorted rows to ``[tokens, top_k, N]``."""
        if _is_at_most(self.order, _FEW_ROWS):
            rows = torch.empty_like(rows).index_copy_(0, self.order, rows)
        else:  # PyTorch gathers 16 bytes at a time, but scatters single elements
            rows = rows.index_select(0, self.places())
        return torch.unflatten(rows, 0, (-1, self.top_k))

    def places(self) -> Tensor:
        """For each of the flattened top-k choices, its sorted row."""
        rows = torch.arange(self.order.shape[0], device=self.order.device)
        return torch.empty_like(self.order).scatter_(0, self.order, rows)


def _is_at_most(tensor: Tensor, length: int) -> bool:
    """False in a traced graph, which has to serve every length."""
    return not torch.compiler.is_compiling() and tensor.shape[0] <= length


def _are_few(keys: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return is_certain(keys.shape[0] <= _FEW_COMPILED_KEYS)
    return keys.shape[0] <= _FEW_KEYS


def _narrowest_type(num_experts: int) -> torch.dtype:
    if num_experts < 2**8:
        return torch.uint8
    return torch.int16 if num_experts < 2**15 else torch.int32
