"""One suite's results as Markdown tables."""

import statistics
from collections.abc import Sequence

from benchmarks import bars
from benchmarks.markdown import ratio, table
from benchmarks.results import Baseline, Choice, Result, bands_of, choices, group_by
from benchmarks.suites import SUITES, Suite

_WORST_CHOICES_LISTED = 10


def summary(suite: Suite, results: Sequence[Result]) -> str:
    """An overview, and then the figures that the suite's bars name."""
    parts = [_overview(suite, results)]
    if suite.bars:
        if not suite.tiled_shapes:
            baseline = Baseline(suite.baselines[0].name, results)
            parts.append(bars.extremes(suite.name, results, baseline))
        whole = SUITES[suite.name].cases()
        parts.append(bars.verdicts(suite.name, suite.bars, whole, results))
    return "\n\n".join(parts)


def _overview(suite: Suite, results: Sequence[Result]) -> str:
    """Geometric means for each band, or every case where there are few."""
    baselines = [Baseline(baseline.name, results) for baseline in suite.baselines]
    if suite.candidates is not None:
        picks = choices(results)
        return f"{_choice_summary(suite, picks, baselines[0])}\n\n{_worst_choices(suite, picks)}"
    if suite.tiled_shapes:
        return _tiled_summary(suite, results, baselines[0])
    if suite.grouped_shapes or suite.is_contended:
        return details(suite, results)
    cell = _microseconds_and_means if suite.grad_modes else _means
    bands = bands_of(results)
    rows = []
    for contender, own in group_by(results, lambda result: result.contender).items():
        by_band = group_by(own, lambda result: result.case.band)
        rows.append([contender, *(cell(by_band[band], baselines) for band in bands)])
    figures = "the host's µs for a call, and speed" if suite.grad_modes else "speed"
    caption = f"{suite.name}: {figures} against {' / '.join(each.name for each in baselines)}"
    if any(result.status != "ok" for result in results):
        caption += " (*: without the cases that it refused or got wrong)"
    return table(caption, ["", *bands], rows)


def details(suite: Suite, results: Sequence[Result]) -> str:
    """Every case."""
    baseline = Baseline(suite.baselines[0].name, results)
    if suite.candidates is not None:
        return _candidate_details(suite, results, baseline)
    by_case = group_by(results, lambda result: result.case)
    return table(
        f"{suite.name}: µs, and speed against {baseline.name}",
        ["case", *dict.fromkeys(result.contender for result in results)],
        ([str(case), *(_cell(r, baseline) for r in own)] for case, own in by_case.items()),
    )


def _tiled_summary(suite: Suite, results: Sequence[Result], baseline: Baseline) -> str:
    """Every case, as there are few."""
    peers = {result.case: result for result in results if result.contender == baseline.name}
    ours = [result for result in results if result.contender != baseline.name]

    def case_row(result: Result) -> list[str]:
        pair = result, peers[result.case]
        return [
            str(result.case),
            " / ".join(f"{r.microseconds:.1f}" if r.status == "ok" else r.status for r in pair),
            ratio(baseline.speed(result)),
            " / ".join("-" if r.error is None else f"{r.error:.1e}" for r in pair),
            result.kernel or "",
        ]

    return table(
        f"{suite.name}: tiled_mm / {baseline.name}",
        ["case", "µs", "speed", "relative error", "kernel"],
        map(case_row, ours),
    )


def _choice_summary(suite: Suite, picks: Sequence[Choice], baseline: Baseline) -> str:
    def row(product: str, band: str, group: Sequence[Choice]) -> list[str]:
        worst = max(group, key=lambda choice: choice.loss)
        return [
            product,
            band,
            ratio(baseline.mean_speed(choice.chosen for choice in group)),
            ratio(baseline.mean_speed(choice.best for choice in group)),
            f"{statistics.geometric_mean(choice.loss for choice in group) - 1:.1%}",
            f"{worst.loss - 1:.1%} at {worst.chosen.case}",
        ]

    def rows(product: str, own: Sequence[Choice]) -> list[list[str]]:
        by_band = group_by(own, lambda choice: choice.chosen.case.band)
        if len(by_band) > 1:
            by_band["all"] = list(own)
        return [row(product, band, group) for band, group in by_band.items()]

    by_product = group_by(picks, lambda choice: choice.product)
    if len(by_product) > 1:
        by_product["all"] = list(picks)
    return table(
        f"{suite.name}: the planner's choice and the best kernel, as speed against {baseline.name}",
        ["", "band", "choice", "best", "mean loss", "worst loss"],
        (cells for product, own in by_product.items() for cells in rows(product, own)),
    )


def _worst_choices(suite: Suite, picks: Sequence[Choice]) -> str:
    def row(choice: Choice) -> list[str]:
        kernels = (f"{r.kernel} ({r.microseconds:.1f})" for r in (choice.chosen, choice.best))
        return [str(choice.chosen.case), choice.product, f"{choice.loss - 1:.1%}", *kernels]

    worst = sorted((choice for choice in picks if choice.loss > 1), key=lambda choice: -choice.loss)
    return table(
        f"{suite.name}: the worst choices",
        ["case", "product", "loss", "choice (µs)", "best (µs)"],
        map(row, worst[:_WORST_CHOICES_LISTED]),
    )


def _candidate_details(suite: Suite, results: Sequence[Result], baseline: Baseline) -> str:
    best = {choice.best for choice in choices(results)}

    def row(result: Result) -> list[str]:
        marks = ["chosen"] * result.is_choice + ["best"] * (result in best)
        cycles = "" if result.estimated_cycles is None else f"{result.estimated_cycles:.0f}"
        return [
            str(result.case),
            result.contender,
            _cell(result, baseline),
            cycles,
            " ".join(marks),
        ]

    return table(
        f"{suite.name}: µs, and speed against {baseline.name}",
        ["case", "candidate", "measured", "estimated cycles", ""],
        map(row, results),
    )


def _means(results: Sequence[Result], baselines: Sequence[Baseline]) -> str:
    means = " / ".join(ratio(baseline.mean_speed(results)) for baseline in baselines)
    return means if all(result.status == "ok" for result in results) else f"{means} *"


def _microseconds_and_means(results: Sequence[Result], baselines: Sequence[Baseline]) -> str:
    times = [result.microseconds for result in results if result.status == "ok"]
    mean = f"{statistics.geometric_mean(times):.1f}" if times else "-"
    return f"{mean} ({_means(results, baselines)})"


def _cell(result: Result, baseline: Baseline) -> str:
    if result.status != "ok":
        return result.status
    bandwidth = f", {result.rate / 1e3:.0f} GB/s" if result.bytes_moved else ""
    return f"{result.microseconds:.1f} ({ratio(baseline.speed(result))}{bandwidth})"
