"""The ways of calling ``mirgemm.fp8_mm`` that are timed."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.operands import Form, Operands, Stored
from mirgemm import _kernels

# The relative error that fp8_mm promises on normal data, by output type.
_ERROR_BOUNDS = {torch.bfloat16: 3.5e-3, torch.float32: 3e-4}


@dataclass(frozen=True)
class Product:
    name: str
    x: Form
    w: Form
    act_quant: str = "none"
    x_as_multiplied: Form | None = None  # what `act_quant` turns x into
    kernels: str | None = None  # a glob that limits the planner

    def contender(self, *, is_choice: bool = False) -> Contender:
        return Contender(self.name, self._prepare, is_choice=is_choice)

    def candidates(self, glob: str, operands: Operands) -> list[Contender]:
        """One contender for each kernel that matches ``glob`` and can run the case."""
        names = [
            candidate.name
            for candidate in self._plan(operands).candidates
            if candidate.obstacle is None and fnmatchcase(candidate.name, glob)
        ]
        if not names:
            return []
        choice = replace(self, kernels=glob)._plan(operands).kernel
        return [
            replace(self, name=f"{self.name}/{name}", kernels=name).contender(
                is_choice=name == choice
            )
            for name in names
        ]

    def _prepare(self, operands: Operands) -> Work:
        x = operands.x(self.x)
        plan = self._plan(operands)
        return Work(
            calls=[partial(self._call, x, w) for w in operands.weights.copies(self.w)],
            error_of=partial(operands.product_error, self.x_as_multiplied or self.x, self.w),
            error_bound=_ERROR_BOUNDS[self.x.dtype if x.scale is None else torch.bfloat16],
            kernel=plan.kernel,
            estimated_cycles=plan.cycles,
        )

    def _plan(self, operands: Operands) -> _kernels.Plan:
        x, w = operands.x(self.x), operands.weights.copies(self.w)[0]
        with self._limited_planner():
            return _kernels.plan(x.values, w.values, x.scale, w.scale, **self._keywords())

    def _call(self, x: Stored, w: Stored) -> Tensor:
        with self._limited_planner():
            return mirgemm.fp8_mm(x.values, w.values, x.scale, w.scale, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        return {"x_block": self.x.block, "w_block": self.w.block, "act_quant": self.act_quant}

    def _limited_planner(self) -> AbstractContextManager[None]:
        return nullcontext() if self.kernels is None else _kernels.forced(self.kernels)
