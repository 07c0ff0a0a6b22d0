"""Runs a suite: prepares each contender, times them together, and checks what they returned."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import grouped, tiled
from benchmarks.contender import Contender, OnDevice, Work
from benchmarks.contention import Holder
from benchmarks.operands import Operands, Weights
from benchmarks.results import Case, Result, Screening
from benchmarks.screening import screen
from benchmarks.suites import Shape, Suite
from benchmarks.timing import Conditions, Timer, Timing, time_host, time_together, time_wall_clock


@dataclass(frozen=True)
class Method:
    rounds: int = 11
    rotation_bytes: int = 200_000_000  # four times an H100's L2
    finalists: int = 4  # the fastest candidates of a screening, which are then timed in rounds
    apart: bool = False  # calls do not follow each other directly
    within: float | None = (
        None  # only kernels estimated within this factor of the best are screened
    )


def run_suites(
    suites: Sequence[Suite], method: Method, pause: Callable[[], None] | None = None
) -> Iterator[tuple[Suite, list[Result], list[Screening]]]:
    """Yields what was measured for one case at a time. ``pause`` is that of ``Conditions``."""
    torch.manual_seed(0)
    for suite in suites:
        device = torch.device(suite.device)
        holder = Holder() if suite.is_contended and device.type == "cuda" else None
        operands_of = maker_of_operands(device, method)
        for case, shape in tqdm(suite.cases().items(), suite.name, disable=None):
            with getattr(torch, case.grad_mode)() if case.grad_mode else nullcontext():
                operands = operands_of(case, shape)
                is_cached = isinstance(operands, Operands) and not operands.weights.outgrows_cache
                conditions = Conditions(method.rotation_bytes * is_cached, holder, pause)
                contenders, screenings = _line_up(suite, case, operands, method)
                results = run_case(case, contenders, operands, method, conditions, _timer(suite))
            if holder:
                holder.check()
            yield suite, results, screenings


def maker_of_operands(device: torch.device, method: Method) -> Callable[[Case, Shape], OnDevice]:
    """Cases that follow each other share their weight, with its copies in every form."""

    @functools.lru_cache(maxsize=1)
    def weights(n: int, k: int, experts: int | None = None) -> Weights:
        return Weights(n, k, device, method.rotation_bytes, experts)

    def operands_of(case: Case, shape: Shape) -> OnDevice:
        if isinstance(shape, tiled.Shape):
            return tiled.Pair(shape, tiled.MODES[case.band], device)
        if isinstance(shape, grouped.Shape):
            return grouped.Routed(shape, weights(shape.n, shape.k, shape.experts))
        return Operands(shape.m, weights(shape.n, shape.k))

    return operands_of


def run_case(
    case: Case,
    contenders: Sequence[Contender],
    operands: OnDevice,
    method: Method,
    conditions: Conditions,
    timer: Timer = time_together,
) -> list[Result]:
    results: dict[Contender, Result] = {}
    ready: dict[Contender, Work] = {}
    for contender in contenders:
        try:
            ready[contender] = contender.warm_up(operands)
        except Exception as refusal:  # each library has its own way of saying no
            message = str(refusal).partition("\n")[0]
            results[contender] = Result(
                case, contender.name, "refused", contender.is_peer, message=message
            )

    timings = timer(list(ready.values()), operands.device, method.rounds, conditions)
    for (contender, work), timing in zip(ready.items(), timings, strict=True):
        results[contender] = _judge(case, contender, work, timing)
    return [results[contender] for contender in contenders]


def _timer(suite: Suite) -> Timer:
    if suite.grad_modes:
        return time_host
    return time_wall_clock if suite.is_wall_clock else time_together


def _line_up(
    suite: Suite, case: Case, operands: Any, method: Method
) -> tuple[list[Contender], list[Screening]]:
    def spaced(contenders: Sequence[Contender]) -> list[Contender]:
        return [contender.apart() if method.apart else contender for contender in contenders]

    ours: list[Contender] = []
    screenings: list[Screening] = []
    for product in suite.products:
        if suite.candidates is None:
            ours += spaced([product.contender()])
        else:
            candidates = spaced(product.candidates(suite.candidates, operands, method.within))
            finalists, times = screen(candidates, operands, method.finalists)
            ours += finalists
            screenings.append(Screening(case, product.name, times))
    return ours + spaced(suite.others + suite.baselines), screenings


def _judge(case: Case, contender: Contender, work: Work, timing: Timing) -> Result:
    error = work.error_of(timing.rerun())
    is_right = error <= work.error_bound
    return Result(
        case,
        contender.name,
        "ok" if is_right else "wrong",
        contender.is_peer,
        microseconds=timing.seconds * 1e6,
        error=error if math.isfinite(error) else None,
        message=None if is_right else f"error {error:.2e}, above {work.error_bound:.2e}",
        bytes_moved=work.bytes_moved,
        kernel=work.kernel,
        estimated_cycles=work.estimated_cycles,
        is_choice=contender.is_choice,
    )
