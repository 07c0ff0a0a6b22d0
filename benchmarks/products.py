"""The ways of calling ``mirgemm.fp8_mm`` and ``mirgemm.fp8_grouped_mm`` that are timed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeAlias

import torch

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.operands import Form, Operands
from mirgemm import _kernels

# The relative error that fp8_mm promises on normal data, by output type.
_ERROR_BOUNDS = {torch.bfloat16: 3.5e-3, torch.float32: 3e-4}

# The cost model's view of one call, for the kernels that it is asked about.
Estimator: TypeAlias = Callable[[Sequence[str]], Mapping[str, "_kernels.Estimate"]]


def candidates_in(
    plan: _kernels.Plan,
    glob: str,
    within: float | None,
    product: str,
    forcing: Callable[[str, int], Callable[..., Work]],
) -> list[Contender]:
    """``forcing`` takes a kernel and its estimated cycles, and gives a contender's ``prepare``."""
    cycles = {
        candidate.name: candidate.cycles
        for candidate in plan.candidates
        if candidate.cycles is not None and fnmatchcase(candidate.name, glob)
    }
    # If the glob leaves out the planner's pick, the cheapest of the rest stands in.
    choice = min(cycles, key=lambda name: (name != plan.kernel, cycles[name]), default=None)
    return [
        Contender(f"{product}/{name}", forcing(name, cycles[name]), is_choice=name == choice)
        for name in cycles
        if within is None or cycles[name] <= within * min(cycles.values())
    ]


@dataclass(frozen=True)
class Product:
    name: str
    x: Form
    w: Form
    act_quant: str = "none"
    x_as_multiplied: Form | None = None  # what `act_quant` turns x into
    accum: str = "precise"
    kernels: str | None = None  # a glob that limits the planner

    def contender(self) -> Contender:
        return Contender(self.name, self._prepare)

    def candidates(
        self, glob: str, operands: Operands, within: float | None = None
    ) -> list[Contender]:
        """One contender for each kernel that matches ``glob`` and can run the case."""

        def forcing(kernel: str, cycles: int) -> Callable[[Operands], Work]:
            return partial(replace(self, kernels=kernel)._work, kernel=kernel, cycles=cycles)

        return candidates_in(self._plan(operands), glob, within, self.name, forcing)

    def estimator(self, operands: Any) -> Estimator:
        arguments = operands.arguments(operands.x(self.x), operands.weights.copies(self.w)[0])
        return lambda kernels: _kernels.estimate(
            kernels, *arguments, op=operands.op, **self._keywords()
        )

    def _prepare(self, operands: Operands) -> Work:
        plan = self._plan(operands)
        return self._work(operands, plan.kernel, plan.cycles)

    def _work(self, operands: Operands, kernel: str | None, cycles: int) -> Work:
        x, keywords = operands.x(self.x), self._keywords()
        return Work(
            calls=[
                partial(getattr(mirgemm, operands.op), *operands.arguments(x, w), **keywords)
                for w in operands.weights.copies(self.w)
            ],
            error_of=partial(operands.product_error, self.x_as_multiplied or self.x, self.w),
            error_bound=_ERROR_BOUNDS[self.x.dtype if x.scale is None else torch.bfloat16],
            kernel=kernel,
            estimated_cycles=cycles,
            context=self._limited_planner,
        )

    def _plan(self, operands: Operands) -> _kernels.Plan:
        x, w = operands.x(self.x), operands.weights.copies(self.w)[0]
        with self._limited_planner():
            return _kernels.plan(*operands.arguments(x, w), op=operands.op, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        """Only those that a user would write."""
        keywords = {
            "x_block": self.x.block,
            "w_block": self.w.block,
            "act_quant": self.act_quant,
            "accum": self.accum,
        }
        defaults = None, "none", "precise"
        return {name: value for name, value in keywords.items() if value not in defaults}

    def _limited_planner(self) -> AbstractContextManager[None]:
        return nullcontext() if self.kernels is None else _kernels.forced(self.kernels)
