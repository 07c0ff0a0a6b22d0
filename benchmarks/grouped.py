"""``mirgemm.fp8_grouped_mm`` beside PyTorch's grouped products, on rows routed at random."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import operands as forms
from benchmarks.contender import Call, Contender, Work
from benchmarks.operands import Form, Operands, Stored, Weights
from benchmarks.peers import ERROR_BOUND
from benchmarks.results import Case


class Shape(NamedTuple):
    experts: int
    mean_rows: int  # of one expert
    n: int
    k: int

    def case(self, suite: str, band: str) -> Case:
        return Case(suite, band, self.mean_rows, self.n, self.k, note=f"×{self.experts}")


SHAPES = (
    Shape(32, 4, 4096, 7168),
    Shape(32, 32, 4096, 7168),
    Shape(32, 256, 4096, 7168),
    Shape(8, 2048, 7168, 2048),
    Shape(128, 8, 1536, 2048),
    Shape(128, 256, 1536, 2048),
)

# The least speeds of these products against bf16 on an H100, over SHAPES.
BARRED_PRODUCTS = ("row", "block")
MEAN_BAR = 2.05
EVERY_CASE_BAR = 1.75


def chosen_shapes(
    shapes: Sequence[Shape],
    experts: Sequence[int] | None,
    rows: Sequence[int] | None,
    weights: Sequence[tuple[int, int]] | None,
) -> tuple[Shape, ...]:
    """For the command line: whatever is given replaces that part of every shape."""
    chosen = (
        Shape(count, m, n, k)
        for shape in shapes
        for (n, k), count, m in itertools.product(
            weights or [(shape.n, shape.k)], experts or [shape.experts], rows or [shape.mean_rows]
        )
    )
    return tuple(dict.fromkeys(chosen))


class Routed(Operands):
    """Rows that have each drawn an expert. The draw is the same in every run."""

    op = "fp8_grouped_mm"

    def __init__(self, mean_rows: int, weights: Weights) -> None:
        experts = len(weights.source)
        super().__init__(experts * mean_rows, weights)
        generator = torch.Generator().manual_seed(0)
        sizes = torch.randint(experts, [experts * mean_rows], generator=generator).bincount(
            minlength=experts
        )
        self._sizes = sizes.tolist()
        self.offsets = sizes.cumsum(0).to(self.device, torch.int32)

    def arguments(self, x: Stored, w: Stored) -> tuple[Tensor | None, ...]:
        return x.values, w.values, self.offsets, x.scale, w.scale

    def exact_product(self, x: Stored, w: Stored) -> Tensor:
        parts = enumerate(x.exact().split(self._sizes))
        return torch.cat([rows @ w.of_expert(expert).exact().t() for expert, rows in parts])


def _peer(name: str, form: Form, bind: Callable[[Stored, Stored, Tensor], Call]) -> Contender:
    def prepare(routed: Routed) -> Work:
        calls = [bind(routed.x(form), copy, routed.offsets) for copy in routed.weights.copies(form)]
        return Work(calls, partial(routed.product_error, form, form), ERROR_BOUND)

    return Contender(name, prepare, is_peer=True)


def _grouped_mm(x: Stored, w: Stored, offsets: Tensor) -> Call:
    return partial(torch._grouped_mm, x.values, w.values.mT, offs=offsets)


def _scaled_grouped_mm(x: Stored, w: Stored, offsets: Tensor) -> Call:
    assert x.scale is not None
    assert w.scale is not None
    arguments = x.values, w.values.mT, x.scale.squeeze(-1), w.scale.squeeze(-1)
    return partial(torch._scaled_grouped_mm, *arguments, offs=offsets, out_dtype=torch.bfloat16)


BF16 = _peer("bf16", forms.BF16, _grouped_mm)
TORCH_ROW = _peer("torch_row", forms.ROW, _scaled_grouped_mm)
