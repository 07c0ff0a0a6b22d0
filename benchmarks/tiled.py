"""``mirgemm.tiled_mm`` beside ``torch.matmul`` in the same precision, on one pair of operands."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.operands import relative_error
from benchmarks.products import Estimator, candidates_in
from benchmarks.results import Case
from mirgemm import _kernels


class Mode(NamedTuple):
    dtype: torch.dtype
    precision: Literal["fp32", "tf32"]
    error_bound: float  # on normal data; for true float32, twice torch.matmul's if that is more


MODES = {
    "fp32": Mode(torch.float32, "fp32", 5e-7),
    "tf32": Mode(torch.float32, "tf32", 2e-3),
    "bf16": Mode(torch.bfloat16, "fp32", 3.5e-3),
    "f16": Mode(torch.float16, "fp32", 6e-4),
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    # As it would be written for contiguous tensors.
    layout: Literal["a @ b.mT", "a @ b", "a.mT @ b"] = "a @ b.mT"

    def case(self, suite: str, mode: str) -> Case:
        notes = [f"×{self.batch}"] * (self.batch > 1) + [self.layout] * (self.layout != "a @ b.mT")
        return Case(suite, mode, self.m, self.n, self.k, note=" ".join([*notes, mode]))


CUBES = tuple(Shape(side, side, side) for side in (512, 1024, 2048, 4096))
OTHER_SHAPES = (
    *(Shape(side, side, side, layout="a @ b") for side in (1024, 4096)),
    *(Shape(side, side, side, layout="a.mT @ b") for side in (1024, 4096)),
    Shape(512, 512, 128, batch=32),
    Shape(16, 4096, 4096),
    Shape(256, 256, 32768),
    Shape(3000, 5000, 1000),
    Shape(2047, 2049, 2051),
)


def chosen_shapes(
    rows: Sequence[int] | None, weights: Sequence[tuple[int, int]] | None
) -> tuple[Shape, ...]:
    """For the command line. M alone makes a cube, and N×K alone takes M = N."""
    if weights:
        return tuple(Shape(m, n, k) for n, k in weights for m in rows or [n])
    return tuple(Shape(m, m, m) for m in rows or ())


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


class Pair:
    """Random operands, as tiled_mm takes them."""

    def __init__(self, shape: Shape, mode: Mode, device: torch.device) -> None:
        def operand(rows: int, is_transposed: bool) -> Tensor:
            sizes = (shape.k, rows) if is_transposed else (rows, shape.k)
            values = torch.randn(shape.batch, *sizes, dtype=mode.dtype, device=device).squeeze(0)
            return values.mT if is_transposed else values

        self.device, self.mode = device, mode
        self.a = operand(shape.m, shape.layout.startswith("a.mT"))
        self.b = operand(shape.n, not shape.layout.endswith("b.mT"))
        self._exact = self.a.double() @ self.b.double().mT

    def error_of(self, c: Tensor) -> float:
        return relative_error(c, self._exact)

    @functools.cached_property
    def error_bound(self) -> float:
        if self.mode != MODES["fp32"]:
            return self.mode.error_bound
        with _matmul_precision("fp32"):
            return max(self.mode.error_bound, 2 * self.error_of(self.a @ self.b.mT))


@dataclass(frozen=True)
class TiledProduct:
    name: str = "tiled_mm"

    def contender(self) -> Contender:
        def prepare(pair: Pair) -> Work:
            plan = _plan(pair)
            return _work(pair, plan.kernel, plan.cycles, is_forced=False)

        return Contender(self.name, prepare)

    def candidates(self, glob: str, pair: Pair, within: float | None = None) -> list[Contender]:
        """One contender for each kernel that matches ``glob`` and can run the case."""
        return candidates_in(
            _plan(pair),
            glob,
            within,
            self.name,
            lambda kernel, cycles: partial(_work, kernel=kernel, cycles=cycles, is_forced=True),
        )

    def estimator(self, pair: Any) -> Estimator:
        a, b, precision = pair.a, pair.b, pair.mode.precision
        return lambda kernels: _kernels.estimate(kernels, a, b, op="tiled_mm", precision=precision)


def _plan(pair: Pair) -> _kernels.Plan:
    return _kernels.plan(pair.a, pair.b, op="tiled_mm", precision=pair.mode.precision)


def _work(pair: Pair, kernel: str | None, cycles: int, is_forced: bool) -> Work:
    return Work(
        [partial(mirgemm.tiled_mm, pair.a, pair.b, precision=pair.mode.precision)],
        pair.error_of,
        pair.error_bound,
        kernel=kernel,
        estimated_cycles=cycles,
        context=partial(_kernels.forced, kernel) if kernel and is_forced else nullcontext,
    )


def _prepare_matmul(pair: Pair) -> Work:
    # It promises no accuracy, and may add the parts of a split K in 16 bits.
    return Work(
        [partial(torch.matmul, pair.a, pair.b.mT)],
        pair.error_of,
        error_bound=1e-2,
        context=partial(_matmul_precision, pair.mode.precision),
    )


MATMUL = Contender("matmul", _prepare_matmul, is_peer=True)
