"""Between one row for each expert and one for each row of x, without the host reading offsets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from mirgemm._library import library, ops


def _ends(offsets: Tensor) -> Tensor:
    """Offsets that fall count as their running maximum, as they do for a GPU's kernels."""
    return offsets.long().cummax(0).values


def repeat_by_expert(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """From ``[E, N]`` to ``[rows, N]``, with zeros past the last offset."""
    numbers = torch.arange(rows, device=offsets.device)
    experts = torch.searchsorted(_ends(offsets), numbers, right=True)
    return pad(values, (0, 0, 0, 1)).index_select(0, experts)


def _sum_by_expert(rows: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    if rows.numel() == 0 or offsets.numel() == 0:
        return rows.new_zeros([len(offsets), rows.shape[1]], dtype=dtype)
    bounds = pad(_ends(offsets).clamp(0, len(rows)), (1, 0))
    # Unlike index_add, this adds in a fixed order. Unlike a product with a mask, it keeps NaN to
    # its own expert.
    return torch.segment_reduce(rows.float(), "sum", offsets=bounds, unsafe=True).to(dtype)


def _fake(rows: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.new_empty([offsets.shape[0], rows.shape[1]], dtype=dtype)


# An operator, because segment_reduce has neither a forward derivative nor a rule for vmap.
library.define("_sum_by_expert(Tensor rows, Tensor offsets, ScalarType dtype) -> Tensor")
library.impl("_sum_by_expert", _sum_by_expert, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::_sum_by_expert", _fake, lib=library)

sum_by_expert: Callable[[Tensor, Tensor, torch.dtype], Tensor] = ops._sum_by_expert.default
