"""Descriptions of fp8_grouped_mm calls."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

import torch
from torch.nn.functional import pad

from support.cases import Case, spell_case
from support.data import arrange, bits

_ENDS_SPELT = 12


@dataclass(frozen=True)
class GroupedCase(Case):
    """`m` counts all rows of x. The scale of w may also be "expert"."""

    op: ClassVar = "fp8_grouped_mm"

    ends: tuple = ()
    offsets: torch.dtype = torch.int32
    offsets_layout: str = "contiguous"
    # Instead of w_layout: "columns" are dense, or aligned rows are "skewed" by each expert.
    expert_layout: str | None = None

    def __str__(self):
        return f"E={len(self.ends)} {spell_case(replace(self, ends=self.ends[:_ENDS_SPELT]))}"

    @property
    def w_shape(self):
        return len(self.ends), self.n, self.k

    def arguments(self, device):
        arguments = super().arguments(device)
        w = arguments["w"]
        if self.expert_layout == "columns":
            w = arrange(w.mT, "padded").mT
        elif self.expert_layout == "skewed":
            w = pad(bits(w).flatten(1), (0, 1), value=0xFF)[:, :-1].view(w.dtype).view(w.shape)
        offsets = torch.tensor(self.ends, dtype=self.offsets, device=device)
        return arguments | {"w": w, "offsets": arrange(offsets, self.offsets_layout)}


def routed(sizes, n, k, *, unrouted=0, **fields):
    """A case from the rows of each expert, and those past the last."""
    return GroupedCase(sum(sizes) + unrouted, n, k, ends=tuple(accumulate(sizes)), **fields)
