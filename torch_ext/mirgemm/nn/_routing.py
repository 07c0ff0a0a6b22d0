"""Sorts the rows of a mixture of experts by expert, and puts them back, all on their device.

A token has one row for each of its top-k choices. Nothing here adds floats in an order that
can change from run to run, in either pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm._sizes import is_certain
from mirgemm.nn._functional import needs_grad

# Up to here a launch costs more than the bytes that it could save.
_FEW_ROWS = 1024
# Up to these, PyTorch and Inductor sort by comparing. Above, each byte of the keys takes a pass.
_FEW_KEYS, _FEW_COMPILED_KEYS = 128, 512
# A counting sort has one for each token and expert.
_MOST_COUNTS = 2**22


class Routing(NamedTuple):
    order: Tensor  # for each sorted row, its place in the flattened top-k choices
    offsets: Tensor  # where each expert's rows end; those for no expert come after them all
    top_k: int
    known_places: Tensor | None = None

    @classmethod
    def of(cls, top_k_index: Tensor, num_experts: int) -> "Routing":
        is_routed = (top_k_index >= 0) & (top_k_index < num_experts)
        keys = top_k_index.where(is_routed, num_experts)
        if _is_worth_counting(keys, num_experts):
            return cls._counted(keys, num_experts)
        keys = keys.flatten()
        if not _are_few(keys):
            keys = keys.to(_narrowest_type(num_experts))
        keys, order = keys.sort(stable=True)
        experts = torch.arange(num_experts, dtype=keys.dtype, device=keys.device)
        offsets = torch.searchsorted(keys, experts, right=True, out_int32=True)
        return cls(order, offsets, top_k_index.shape[1])

    @classmethod
    def _counted(cls, keys: Tensor, num_experts: int) -> "Routing":
        """The same by a counting sort, of which Inductor makes half as many kernels."""
        tokens, top_k = keys.shape
        token = torch.arange(tokens, device=keys.device)[:, None]
        are_same = keys[:, :, None] == keys[:, None, :]  # a token may repeat an expert
        counts = keys.new_zeros(num_experts + 1, tokens, dtype=torch.int32)
        counts[keys, token] = are_same.sum(2, dtype=torch.int32)
        so_far = counts.cumsum(1, dtype=torch.int32)
        totals = so_far[:, -1]
        ends = totals.cumsum(0, dtype=torch.int32)
        places = ((ends - totals)[keys] + so_far[keys, token] - are_same.triu().sum(2)).flatten()
        return cls(_inverse(places), ends[:-1], top_k, places)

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
        return _inverse(self.order) if self.known_places is None else self.known_places


def _inverse(permutation: Tensor) -> Tensor:
    numbers = torch.arange(permutation.shape[0], device=permutation.device)
    return torch.empty_like(permutation).index_copy_(0, permutation, numbers)


def _is_worth_counting(keys: Tensor, num_experts: int) -> bool:
    if not torch.compiler.is_compiling():
        return False
    tokens, top_k = keys.shape
    are_many = is_certain(tokens * top_k > _FEW_COMPILED_KEYS)
    return are_many and is_certain(tokens * num_experts <= _MOST_COUNTS)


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
