"""Two builds' results for the same cases, as the speed of the new against the old."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.markdown import ratio, table
from benchmarks.results import Result, bands_of, group_by

TOLERANCE = 0.01  # how much longer a band may take
_WORST_CASES_LISTED = 12


class Pair(NamedTuple):
    old: Result
    new: Result

    @property
    def speed(self) -> float:
        return self.new.rate / self.old.rate


def describe(old: Sequence[Result], new: Sequence[Result]) -> str:
    earlier = {(result.case, result.contender): result for result in old if result.status == "ok"}
    pairs = [
        Pair(earlier[result.case, result.contender], result)
        for result in new
        if result.status == "ok" and (result.case, result.contender) in earlier
    ]
    ours = [pair for pair in pairs if not pair.new.is_peer]
    by_suite = group_by(pairs, lambda pair: pair.new.case.suite)
    failures = [
        f"{name} build: {result.describe_failure()}"
        for name, results in (("old", old), ("new", new))
        for result in results
        if result.is_failure
    ]
    tables = [_bands(suite, own) for suite, own in by_suite.items()]
    return "\n\n".join([_worst_cases(ours), *tables, "\n".join([*failures, *_verdict(ours)])])


def _mean(pairs: Sequence[Pair]) -> float | None:
    return statistics.geometric_mean(pair.speed for pair in pairs) if pairs else None


def _bands(suite: str, pairs: Sequence[Pair]) -> str:
    bands = bands_of(pair.new for pair in pairs)
    groups = group_by(pairs, lambda pair: pair.new.contender + " (peer)" * pair.new.is_peer)
    groups["all but peers"] = [pair for pair in pairs if not pair.new.is_peer]
    rows = (
        [name, *(ratio(_mean([p for p in own if p.new.case.band == band])) for band in bands)]
        for name, own in groups.items()
    )
    caption = f"{suite}: speed of new against old. A peer is the same in both, and shows the noise"
    return table(caption, ["", *bands], rows)


def _worst_cases(pairs: Sequence[Pair]) -> str:
    def row(pair: Pair) -> list[str]:
        times = (f"{result.microseconds:.1f} {result.kernel or ''}" for result in pair)
        case = pair.new.case
        return [f"{case.suite} {case}", pair.new.contender, ratio(pair.speed), *times]

    worst = sorted(pairs, key=lambda pair: pair.speed)[:_WORST_CASES_LISTED]
    return table("The worst cases", ["case", "", "speed", "old, µs", "new, µs"], map(row, worst))


def _verdict(pairs: Sequence[Pair]) -> Iterator[str]:
    bands = group_by(pairs, lambda p: f"{p.new.case.suite} {p.new.case.band} {p.new.contender}")
    losses = {name: 1 / (_mean(own) or 1) - 1 for name, own in bands.items()}
    slower = {name: loss for name, loss in losses.items() if loss > TOLERANCE}
    cases = len({pair.new.case for pair in pairs})
    yield f"{len(slower)} of {len(bands)} bands are over {TOLERANCE:.0%} slower, in {cases} cases"
    yield from (f"- {name}: {loss:.1%}" for name, loss in slower.items())
