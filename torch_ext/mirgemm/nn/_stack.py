"""The weights of all experts for one product, with their scales.

Gate and up are quantized apart, as checkpoints have them, and then share a stack. Its scale
has cells low enough that none lies in both: rows where each has a single scale, and a part
of a block where gate's last block is partial. A scale is repeated over its cells.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mirgemm._ops import Block, fp8_grouped_mm
from mirgemm._training import Operand, TrainingRecipe, frozen
from mirgemm.nn._functional import needs_only_grad_of
from mirgemm.nn._scheme import Scheme


class Stack(NamedTuple):
    weight: Tensor  # [E, N, K]
    scale: Tensor | None  # [E], [E, N, 1] or a grid
    input_scale: Tensor | None  # [E]
    scheme: Scheme
    training_recipe: TrainingRecipe | None
    bias: Tensor | None = None  # [E, N]

    def times(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """The product with float rows that are sorted by expert."""
        weight, scale, input_scale, scheme, recipe, bias = self

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            return fp8_grouped_mm(x, weight, offsets, input_scale, scale, bias, **scheme.keywords())

        if recipe is None or not needs_only_grad_of(rows, weight, input_scale, scale, bias):
            return run(rows, bias)
        return frozen(run, rows, Operand(weight, scale, scheme.w_block), bias, offsets, recipe)

    def read(
        self, experts: int | slice, rows: range, block: Block | None, *, per_tensor: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Views of one matrix of some experts, and of its scale without the repeats."""
        values = self.weight[experts, rows.start : rows.stop]
        if self.scale is None:
            return values, None
        height = block[0] if block else len(rows) if per_tensor else 1
        cells, cell_height = self._cells(self.scale, rows)
        return values, cells[experts, :: height // cell_height]

    def write_scale(
        self, experts: int | slice, rows: range, scale: Tensor | None, block: Block | None
    ) -> None:
        """Takes the scale of these rows alone, with two dimensions for each expert."""
        if self.scale is None or scale is None:
            return
        height = block[0] if block else len(rows) // scale.shape[-2]
        cells, cell_height = self._cells(self.scale, rows)
        count = cells.shape[1]
        repeated = scale.repeat_interleave(min(height // cell_height, count), -2)
        cells[experts].copy_(repeated[..., :count, :])

    def _cells(self, scale: Tensor, rows: range) -> tuple[Tensor, int]:
        """The part of the scale that covers these rows, and the rows under each of its cells."""
        if scale.dim() == 1:
            return scale[:, None, None], len(rows)
        height = self.scheme.w_block[0] if self.scheme.w_block else 1
        return scale[:, rows.start // height : -(-rows.stop // height)], height


def cut_at(scheme: Scheme, row: int) -> Scheme:
    """The scheme with the highest blocks that divide its own, and of which one starts at `row`."""
    if scheme.w_block is None or row % scheme.w_block[0] == 0:
        return scheme
    height, width = scheme.w_block
    return replace(scheme, w_block=(math.gcd(height, row), width))
