"""``mirgemm.fp8_grouped_mm`` beside PyTorch's grouped products."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from benchmarks import operands as forms
from benchmarks.contender import Call, Contender, Work
from benchmarks.operands import Form, Operands, Stored, Weights, relative_error
from benchmarks.peers import ERROR_BOUND
from benchmarks.results import Case

# Rows draw an expert evenly; or by Zipf's law; or all go to one; or, as on one of eight ranks that
# share the experts, an eighth draw evenly and the rest lie past the last offset.
Routing: TypeAlias = Literal["even", "zipf", "one", "eighth"]


class Shape(NamedTuple):
    experts: int
    mean_rows: int  # of one expert
    n: int
    k: int
    routing: Routing = "even"

    def case(self, suite: str, band: str) -> Case:
        """An uneven routing is a band of its own."""
        note = f"×{self.experts}"
        if self.routing != "even":
            band, note = self.routing, f"{note} {self.routing}"
        return Case(suite, band, self.mean_rows, self.n, self.k, note=note)

    def sizes(self) -> Tensor:
        """The rows of each expert. The draw is the same in every run."""
        generator = torch.Generator().manual_seed(0)
        rows = self.experts * self.mean_rows
        if self.routing == "zipf":
            odds = 1 / (torch.randperm(self.experts, generator=generator) + 1)
            chosen = odds.multinomial(rows, replacement=True, generator=generator)
        elif self.routing == "one":
            chosen = torch.full([rows], self.experts // 2)
        else:
            routed = -(-rows // 8) if self.routing == "eighth" else rows
            chosen = torch.randint(self.experts, [routed], generator=generator)
        return chosen.bincount(minlength=self.experts)


SHAPES = (
    Shape(32, 4, 4096, 7168),
    Shape(32, 32, 4096, 7168),
    Shape(32, 256, 4096, 7168),
    Shape(8, 2048, 7168, 2048),
    Shape(128, 8, 1536, 2048),
    Shape(128, 256, 1536, 2048),
)

_SKEWED_SIZES = (
    Shape(128, 8, 1536, 2048),
    Shape(128, 256, 1536, 2048),
    Shape(32, 32, 4096, 7168),
    Shape(32, 256, 4096, 7168),
    Shape(8, 4096, 7168, 2048),
)
_SKEWS: tuple[Routing, ...] = ("zipf", "one", "eighth")
SKEWED_SHAPES = tuple(size._replace(routing=skew) for size in _SKEWED_SIZES for skew in _SKEWS)


def chosen_shapes(
    shapes: Sequence[Shape],
    experts: Sequence[int] | None,
    rows: Sequence[int] | None,
    weights: Sequence[tuple[int, int]] | None,
) -> tuple[Shape, ...]:
    """For the command line: whatever is given replaces that part of every shape."""
    chosen = (
        Shape(count, m, n, k, shape.routing)
        for shape in shapes
        for (n, k), count, m in itertools.product(
            weights or [(shape.n, shape.k)], experts or [shape.experts], rows or [shape.mean_rows]
        )
    )
    return tuple(dict.fromkeys(chosen))


class Routed(Operands):
    """Rows that are sorted by the expert that each has drawn."""

    op = "fp8_grouped_mm"

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__(shape.experts * shape.mean_rows, weights)
        sizes = shape.sizes()
        self._sizes = sizes.tolist()
        self.offsets = sizes.cumsum(0).to(self.device, torch.int32)

    def arguments(self, x: Stored, w: Stored) -> tuple[Tensor | None, ...]:
        return x.values, w.values, self.offsets, x.scale, w.scale

    def exact_product(self, x: Stored, w: Stored) -> Tensor:
        rows = x.exact()
        product = rows.new_zeros(len(rows), w.values.shape[1])
        ends = itertools.pairwise([0, *itertools.accumulate(self._sizes)])
        for expert, (start, end) in enumerate(ends):
            if start < end:
                product[start:end] = rows[start:end] @ w.of_expert(expert).exact().t()
        return product

    def error_in_routed_rows(self, form: Form, y: Tensor) -> float:
        """For PyTorch's products, which leave the rows past the last offset unwritten."""
        count = sum(self._sizes)
        return relative_error(y[:count], self.reference(form, form)[:count])


def _peer(name: str, form: Form, bind: Callable[[Stored, Stored, Tensor], Call]) -> Contender:
    def prepare(routed: Routed) -> Work:
        calls = [bind(routed.x(form), copy, routed.offsets) for copy in routed.weights.copies(form)]
        return Work(calls, partial(routed.error_in_routed_rows, form), ERROR_BOUND)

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
