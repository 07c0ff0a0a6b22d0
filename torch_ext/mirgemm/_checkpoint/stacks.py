"""A model's stacks of expert weights, each as the stored tensors that make it up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from mirgemm._checkpoint.contents import CASTABLE, Entry, Fp8Weight, stored_of
from mirgemm._checkpoint.hf.names import Share


@dataclass(frozen=True)
class Piece:
    """A stored tensor, and its place in a stack. It serves one expert, or all of them."""

    experts: slice
    rows: range
    entry: Entry
    turned: bool = False  # a float tensor that is [E, K, N]; an FP8 one's layout says so

    def read_float(self) -> Tensor:
        if isinstance(self.entry, Fp8Weight):
            return self.entry.read_float()
        return self.entry.read().mT if self.turned else self.entry.read()

    def copy_into(self, stack: Tensor, values: Tensor) -> None:
        stack[self.experts, self.rows.start : self.rows.stop] = values


@dataclass(frozen=True)
class Stacked:
    """Pieces that cover an ``[E, N, K]`` tensor once, and are checked but for their scales."""

    shape: tuple[int, ...]
    pieces: list[Piece]
    is_held_turned: bool = False  # the model's float tensor is [E, K, N]

    @classmethod
    def whole(cls, shape: tuple[int, ...], entry: Entry, *, turned: bool) -> "Stacked":
        count, n, k = shape
        _check(entry, (count, k, n) if turned else shape)
        if isinstance(entry, Fp8Weight):
            entry = replace(entry, layout=replace(entry.layout, transposed=turned))
        return cls(shape, [Piece(slice(None), range(n), entry, turned)])

    @classmethod
    def of_shares(
        cls, name: str, shape: tuple[int, ...], shares: Sequence[tuple[Share, Entry]]
    ) -> "Stacked":
        count, n, k = shape
        parts = shares[0][0].parts
        height = n // parts
        pieces: dict[tuple[int, int], Piece] = {}
        for (expert, part, _), entry in shares:
            stored = stored_of(entry)
            if expert >= count:
                raise stored.fault(f"is for expert {expert}, but the model has {count} of them")
            if other := pieces.get((expert, part)):
                raise stored.fault(f"and {stored_of(other.entry).name} are the same part of {name}")
            _check(entry, (height, k))
            rows = range(part * height, (part + 1) * height)
            pieces[expert, part] = Piece(slice(expert, expert + 1), rows, entry)
        for expert, part in product(range(count), range(parts)):
            if (expert, part) not in pieces:
                matrix = "weight" if parts == 1 else ("gate", "up")[part]
                raise stored_of(shares[0][1]).fault(
                    f"is part of {name}, for which the {matrix} of expert {expert} is missing"
                )
        return cls(shape, list(pieces.values()))

    def read_float(self, dtype: torch.dtype) -> Tensor:
        """As the model holds it."""
        first = self.pieces[0]
        if first.experts == slice(None):
            stack = first.read_float()
        else:
            stack = torch.empty(self.shape, dtype=dtype, device="cpu")
            for piece in self.pieces:
                piece.copy_into(stack, piece.read_float())
        return stack.mT if self.is_held_turned else stack


def _check(entry: Entry, shape: tuple[int, ...]) -> None:
    if not isinstance(entry, Fp8Weight) and entry.dtype not in CASTABLE:
        raise entry.fault(f"is {entry.dtype}, but the model needs floats, or FP8 with its scales")
    stored_of(entry).check_shape(shape)
