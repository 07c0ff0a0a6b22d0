"""How a product's rows relate to experts and to tokens."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from mirgemm._library import ops

_combine: Callable[[Tensor, Tensor], Tensor] = ops._combine.default


class Routes(NamedTuple):
    """A linear layer has none of these, and experts whose rows come sorted have only offsets.

    Otherwise the product gathers its sorted rows from the tokens, or adds up each token's rows of
    its result. Its backward pass does the opposite. Neither adds in an order that can change.
    """

    offsets: Tensor | None = None  # where each expert's rows end
    tokens: Tensor | None = None  # [rows], the token of each
    places: Tensor | None = None  # [tokens, top_k] in int32, the rows of each
    gathers: bool = False

    @staticmethod
    def of_block(offsets: Tensor, order: Tensor, places: Tensor, top_k: int) -> "Routes":
        """For its first product. ``order`` sorts the flattened choices; ``places`` undoes it."""
        places = places.view(places.shape[0] // top_k, top_k).int()
        return Routes(offsets, order // top_k, places, gathers=True)

    def reversed(self) -> "Routes":
        """For a block's other product."""
        return Routes(self.offsets, self.tokens, self.places, not self.gathers)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.offsets, self.tokens, self.places

    def sources(self) -> Tensor | None:
        """Which of the input's rows the product takes, if not all in their order."""
        return self.tokens if self.gathers else None

    def gather(self, x: Tensor) -> Tensor:
        index = self.sources()
        return x if index is None else x.index_select(0, index)

    def combine(self, y: Tensor) -> Tensor:
        if self.places is None or self.gathers:
            return y
        return _combine(y, self.places)
