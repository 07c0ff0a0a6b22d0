"""Runs a suite: prepares each contender, times them together, and checks what they returned."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import grouped, tiled
from benchmarks.contender import Contender, OnDevice, Work
from benchmarks.operands import Operands, Weights
from benchmarks.results import Case, Result, Screening, group_by
from benchmarks.screening import screen
from benchmarks.suites import Suite
from benchmarks.timing import Timing, time_host, time_together


@dataclass(frozen=True)
class Method:
    rounds: int = 11
    rotation_bytes: int = 200_000_000  # four times an H100's L2
    finalists: int = 4  # the fastest candidates of a screening, which are then timed in rounds
    apart: bool = False  # calls do not follow each other directly


def run_suite(suite: Suite, method: Method) -> Iterator[tuple[list[Result], list[Screening]]]:
    """Yields what was measured for one case at a time."""
    device = torch.device(suite.device)
    for mode, shape in itertools.product(suite.tiled_modes, suite.tiled_shapes):
        case, pair = shape.case(suite.name, mode), tiled.Pair(shape, tiled.MODES[mode], device)
        contenders, screenings = _line_up(suite, case, pair, method)
        yield run_case(case, contenders, pair, method), screenings
    by_weights = group_by(suite.grouped_shapes, lambda shape: (shape.experts, shape.n, shape.k))
    for (experts, n, k), shapes in by_weights.items():
        weights = Weights(n, k, device, method.rotation_bytes, experts)
        for routing in shapes:
            case = routing.case(suite.name, suite.band(routing.mean_rows))
            routed = grouped.Routed(routing.mean_rows, weights)
            contenders, screenings = _line_up(suite, case, routed, method)
            yield run_case(case, contenders, routed, method), screenings
    for n, k in suite.shapes:
        weights = Weights(n, k, device, method.rotation_bytes)
        for m, grad_mode in itertools.product(suite.rows, suite.grad_modes or [None]):
            band = f"{suite.band(m)} {grad_mode}" if grad_mode else suite.band(m)
            case = Case(suite.name, band, m, n, k, grad_mode)
            with getattr(torch, grad_mode)() if grad_mode else nullcontext():
                operands = Operands(m, weights)
                contenders, screenings = _line_up(suite, case, operands, method)
                results = run_case(case, contenders, operands, method)
            yield results, screenings


def run_case(
    case: Case, contenders: Sequence[Contender], operands: OnDevice, method: Method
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

    timer = time_host if case.grad_mode else time_together
    timings = timer(list(ready.values()), operands.device, method.rounds)
    for (contender, work), timing in zip(ready.items(), timings, strict=True):
        results[contender] = _judge(case, contender, work, timing)
    return [results[contender] for contender in contenders]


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
            candidates = spaced(product.candidates(suite.candidates, operands))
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
