"""Fits the cost model's constants to measured times, and says how well the planner then chooses.

It reads the results.json of runs that screened kernels, such as `python -m benchmarks sweep other
--kernel 'sm90_*'`, and needs no GPU itself. A constant also sets its kernels' rank among those that
were not timed, so --only keeps the fit to the ones that the runs say enough about.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import grouped
from benchmarks.products import Estimator
from benchmarks.results import Case, group_by
from benchmarks.runner import Method, maker_of_operands
from benchmarks.suites import SUITES
from mirgemm import _kernels

_CSRC = Path(__file__).parents[1] / "csrc"
_CYCLES_PER_MICROSECOND = 1755

# A candidate's error counts half if it is this much slower than the best, and little if far slower.
_HALF_WEIGHT_LOSS = 0.15
# With none, the fit would shrink all times, and with them those of kernels that were not timed.
_SHARED_ERROR_WEIGHT = 0.2
# A race's loss is an error too. It has a slope once choices are blurred by this share of a time.
_LOSS_WEIGHT = 4
_BLUR = 0.03
# Holds a constant near its old value, unless the times say much about it.
_STIFFNESS = 1.5


@dataclass(frozen=True)
class Race:
    """The measured times of several kernels on one call."""

    name: str
    cycles: Mapping[str, float]
    estimate: Estimator


@dataclass(frozen=True)
class Fit:
    """The model at some values of its constants, linearized in their logarithms."""

    errors: Tensor  # relative and weighted, one for each kernel in each race, and its loss
    slopes: Tensor  # of those, by each constant
    losses: Mapping[str, float]  # how much longer the estimated best takes than the measured best

    def __str__(self) -> str:
        worst = max(self.losses, key=self.losses.__getitem__)
        mean = sum(self.losses.values()) / len(self.losses)
        return f"the choice loses {mean:.1%} on average, and {self.losses[worst]:.0%} at {worst}"


def read_races(path: Path) -> Iterator[Race]:
    """A screening gives two: the rough times of all its kernels, and the finalists' exact ones."""
    record = json.loads(path.read_text(encoding="utf-8"))
    finalists = group_by(
        (each for each in record["results"] if each["status"] == "ok"),
        lambda each: (Case(**each["case"]), each["contender"].partition("/")[0]),
    )
    operands_of = maker_of_operands(torch.device("meta"), Method(rotation_bytes=1))
    for screening in record["screenings"]:
        case = Case(**screening["case"])
        suite = SUITES[case.suite]
        shape = suite.shape_of(case)
        if isinstance(shape, grouped.Shape) and shape.routing != "even":
            continue  # the model is of rows that are routed at random
        product = next(each for each in suite.products if each.name == screening["product"])
        estimate = product.estimator(operands_of(case, shape))
        rough = {each["kernel"]: each["burst_microseconds"] for each in screening["candidates"]}
        exact = finalists.get((case, product.name), [])
        for name, times in (
            ("screened", rough),
            ("finalists", {each["kernel"]: each["microseconds"] for each in exact}),
        ):
            cycles = {kernel: us * _CYCLES_PER_MICROSECOND for kernel, us in times.items() if us}
            yield Race(f"{case} {product.name} ({name})", cycles, estimate)


def _excess_loss(estimates: Tensor, loss: Tensor) -> Tensor:
    """What a blurred choice loses, beyond what it would with exact estimates.

    The result and each row of ``estimates`` are a value and then its slopes.
    """
    odds, exact_odds = ((-times / _BLUR).softmax(0) for times in (estimates[:, 0], loss))
    excess = -(odds * (loss - odds @ loss)) @ estimates / _BLUR
    excess[0] = (odds - exact_odds) @ loss
    return excess


def linearize(races: Sequence[Race], constants: Mapping[str, float]) -> Fit:
    for name, value in constants.items():
        _kernels.set_cost_constant(name, value)
    errors: list[Tensor] = []
    slopes: list[Tensor] = []
    losses = {}
    for race in races:
        estimates = race.estimate(list(race.cycles))
        if len(estimates) < 2:
            continue
        measured = torch.tensor([race.cycles[kernel] for kernel in estimates], dtype=torch.float64)
        rows = measured.new_tensor(
            [
                [each.cycles, *(each.slopes.get(name, 0) for name in constants)]
                for each in estimates.values()
            ]
        )
        loss = measured / measured.min() - 1
        losses[race.name] = float(loss[rows[:, 0].argmin()])

        excess = _LOSS_WEIGHT * _excess_loss(rows / measured.min(), loss)

        # The choice depends only on differences, so most of what all kernels share is taken out.
        weights = 1 / (1 + (loss[:, None] / _HALF_WEIGHT_LOSS) ** 2)
        rows[:, 0] -= measured
        rows -= (1 - _SHARED_ERROR_WEIGHT) * (rows * weights).sum(0) / weights.sum()
        rows *= (weights / weights.sum()).sqrt() / measured.min()
        errors += rows[:, 0], excess[:1]
        slopes += rows[:, 1:], excess[None, 1:]
    return Fit(torch.cat(errors), torch.cat(slopes), losses)


def refit(races: Sequence[Race], start: Mapping[str, float], steps: int) -> dict[str, float]:
    """Gauss-Newton in the constants' logarithms, which keeps them positive."""
    moves = torch.zeros(len(start), dtype=torch.float64)
    constants = dict(start)
    for _ in range(steps):
        fit = linearize(races, constants)
        normal = fit.slopes.T @ fit.slopes + _STIFFNESS * torch.eye(len(start))
        step = torch.linalg.solve(normal, -(fit.slopes.T @ fit.errors + _STIFFNESS * moves))
        moves += step / max(1.0, 2 * float(step.abs().max()))
        factors = moves.exp().tolist()
        constants = {
            name: float(f"{value * factor:.3g}")
            for (name, value), factor in zip(start.items(), factors, strict=True)
        }
    return constants


def write_constants(constants: Mapping[str, float], csrc: Path) -> None:
    def rewritten(match: re.Match[str]) -> str:
        return f"MIRGEMM_FITTED({match[1]}, {constants[match[1]]:g})"

    for source in csrc.rglob("*.cpp"):
        old = source.read_text(encoding="utf-8")
        new = re.sub(r"MIRGEMM_FITTED\((\w+), [^)]+\)", rewritten, old)
        if new != old:
            source.write_text(new, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.refit", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="results.json files")
    parser.add_argument("--steps", type=int, default=6, help="of the fit (%(default)s)")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="these constants")
    parser.add_argument("--write", action="store_true", help="put the new values into csrc/")
    options = parser.parse_args(argv)
    races = [race for path in options.results for race in read_races(path)]
    if not races:
        parser.error("these runs screened no kernels; run them with --kernel 'sm90_*'")

    old = _kernels.cost_constants()
    print(f"Before, in {len(races) // 2} calls: {linearize(races, old)}")
    free = {
        name: old[name] for name in old if any(fnmatchcase(name, glob) for glob in options.only)
    }
    if not free:
        parser.error("--only matches no constant")
    new = old | refit(races, free, options.steps)
    for name in filter(lambda name: new[name] != old[name], old):
        print(f"  {name}: {old[name]:g} -> {new[name]:g}")
    print(f"After: {linearize(races, new)}")
    if options.write:
        write_constants(new, _CSRC)
    return 0


if __name__ == "__main__":
    sys.exit(main())
