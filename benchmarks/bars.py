"""The speeds that a suite is to reach on an H100, and whether a run reached them."""

import statistics
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

from benchmarks.markdown import ratio, table
from benchmarks.results import Baseline, Case, Result, group_by

Figure: TypeAlias = Literal["geometric mean", "worst case", "share slower", "microseconds"]


class Bar(NamedTuple):
    figure: Figure
    contenders: tuple[str, ...]
    baseline: str  # microseconds need none
    limit: float  # the least speed, or the largest share or time
    only: str | None = None  # a band, or one case

    def covers(self, case: Case) -> bool:
        return self.only in (None, case.band, str(case))


def extremes(suite: str, results: Sequence[Result], baseline: Baseline) -> str:
    """Every figure that a bar can name, for each contender."""
    figures: Sequence[Figure] = "geometric mean", "worst case", "share slower"
    rows = (
        [contender, *(_measure(figure, baseline.speeds(own))[1] for figure in figures)]
        for contender, own in group_by(results, lambda result: result.contender).items()
        if contender != baseline.name
    )
    return table(f"{suite}: speed against {baseline.name} over all cases", ["", *figures], rows)


def verdicts(
    suite: str, bars: Sequence[Bar], cases: Collection[Case], results: Sequence[Result]
) -> str:
    """``cases`` are the whole suite's. A bar is judged only if all of its own came out right."""

    def row(bar: Bar) -> list[str]:
        wanted = {(case, name) for case in cases if bar.covers(case) for name in bar.contenders}
        own = [r for r in results if bar.covers(r.case) and r.contender in bar.contenders]
        is_share, is_time = bar.figure == "share slower", bar.figure == "microseconds"
        if is_time:
            values = {result: result.microseconds for result in own if result.status == "ok"}
        else:
            values = Baseline(bar.baseline, results).speeds(own)
        value, text = _measure(bar.figure, values)
        if value is None or wanted != {(result.case, result.contender) for result in values}:
            verdict = "incomplete"
        else:
            is_met = value <= bar.limit if is_share or is_time else value >= bar.limit
            verdict = "met" if is_met else "missed"
        what = [", ".join(bar.contenders), bar.only or "all", bar.baseline, bar.figure]
        return [*what, text, f"{bar.limit:.0%}" if is_share else f"{bar.limit:.2f}", verdict]

    header = ["", "cases", "against", "figure", "measured", "bar", ""]
    return table(f"{suite}: the bars for an H100", header, map(row, bars))


def _measure(figure: Figure, values: dict[Result, float]) -> tuple[float | None, str]:
    if not values:
        return None, "-"
    if figure == "microseconds":
        longest = max(values.values())
        return longest, f"{longest:.1f}"
    if figure == "geometric mean":
        mean = statistics.geometric_mean(values.values())
        return mean, ratio(mean)
    if figure == "share slower":
        share = statistics.fmean(speed < 1 for speed in values.values())
        return share, f"{share:.1%}"
    worst = min(values, key=values.__getitem__)
    return values[worst], f"{ratio(values[worst])} at {worst.case}"
