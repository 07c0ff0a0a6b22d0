"""One suite's results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks import grouped, tiled
from benchmarks.results import Baseline, Choice, Result, choices, group_by
from benchmarks.suites import Suite

_WORST_CHOICES_LISTED = 10


def summary(suite: Suite, results: Sequence[Result]) -> str:
    """Geometric means for each band."""
    baselines = [Baseline(baseline.name, results) for baseline in suite.baselines]
    if suite.candidates is not None:
        picks = choices(results)
        return f"{_choice_summary(suite, picks, baselines[0])}\n\n{_worst_choices(suite, picks)}"
    if suite.tiled_shapes:
        return _tiled_summary(suite, results, baselines[0])
    if suite.grouped_shapes:
        return _grouped_summary(suite, results, baselines[0])
    cell = _microseconds_and_means if suite.grad_modes else _means
    bands = list(dict.fromkeys(result.case.band for result in results))
    rows = []
    for contender, own in group_by(results, lambda result: result.contender).items():
        by_band = group_by(own, lambda result: result.case.band)
        rows.append([contender, *(cell(by_band[band], baselines) for band in bands)])
    figures = "the host's µs for a call, and speed" if suite.grad_modes else "speed"
    caption = f"{suite.name}: {figures} against {' / '.join(each.name for each in baselines)}"
    if any(result.status != "ok" for result in results):
        caption += " (*: without the cases that it refused or got wrong)"
    return _table(caption, ["", *bands], rows)


def details(suite: Suite, results: Sequence[Result]) -> str:
    """Every case."""
    baseline = Baseline(suite.baselines[0].name, results)
    if suite.candidates is not None:
        return _candidate_details(suite, results, baseline)
    by_case = group_by(results, lambda result: result.case)
    return _table(
        f"{suite.name}: µs, and speed against {baseline.name}",
        ["case", *dict.fromkeys(result.contender for result in results)],
        ([str(case), *(_cell(r, baseline) for r in own)] for case, own in by_case.items()),
    )


def _tiled_summary(suite: Suite, results: Sequence[Result], baseline: Baseline) -> str:
    """Every case, as there are few, and then the bars if the cases are theirs."""
    peers = {result.case: result for result in results if result.contender == baseline.name}
    ours = [result for result in results if result.contender != baseline.name]

    def case_row(result: Result) -> list[str]:
        pair = result, peers[result.case]
        return [
            str(result.case),
            " / ".join(f"{r.microseconds:.1f}" if r.status == "ok" else r.status for r in pair),
            _ratio(baseline.speed(result)),
            " / ".join("-" if r.error is None else f"{r.error:.1e}" for r in pair),
            result.kernel or "",
        ]

    def bar_row(bar: tiled.Bar) -> list[str]:
        cases = {tiled.Shape(size, size, size).case(suite.name, bar.mode) for size in bar.sizes}
        own = [result for result in ours if result.case in cases and baseline.speed(result)]
        speed = baseline.mean_speed(own) if len(own) == len(cases) else None
        return [
            bar.mode,
            ", ".join(map(str, bar.sizes)),
            _ratio(speed),
            f"{bar.speed:.2f}",
            _verdict(speed, bar.speed),
        ]

    cases = _table(
        f"{suite.name}: tiled_mm / {baseline.name}",
        ["case", "µs", "speed", "relative error", "kernel"],
        map(case_row, ours),
    )
    if suite.tiled_shapes != tiled.CUBES:
        return cases
    bars = _table(
        f"{suite.name}: geometric means, and the bars for an H100",
        ["mode", "cubes", "speed", "bar", ""],
        map(bar_row, tiled.BARS),
    )
    return f"{cases}\n\n{bars}"


def _grouped_summary(suite: Suite, results: Sequence[Result], baseline: Baseline) -> str:
    """Every case, as there are few. A bar is judged only on all of its cases."""

    def row(contender: str, own: Sequence[Result]) -> list[str]:
        speeds = [speed for speed in map(baseline.speed, own) if speed is not None]
        mean, least = baseline.mean_speed(own), min(speeds, default=None)
        is_whole = suite.grouped_shapes == grouped.SHAPES and len(speeds) == len(grouped.SHAPES)

        def judged(speed: float | None, bar: float) -> str:
            if contender not in grouped.BARRED_PRODUCTS:
                return ""
            return f"{bar:.2f}: {_verdict(speed if is_whole else None, bar)}"

        return [
            contender,
            _ratio(mean),
            judged(mean, grouped.MEAN_BAR),
            _ratio(least),
            judged(least, grouped.EVERY_CASE_BAR),
        ]

    means = _table(
        f"{suite.name}: speed against {baseline.name}, and the bars for an H100",
        ["", "geometric mean", "bar", "worst case", "bar"],
        (row(*entry) for entry in group_by(results, lambda result: result.contender).items()),
    )
    return f"{details(suite, results)}\n\n{means}"


def _verdict(speed: float | None, bar: float) -> str:
    if speed is None:
        return "not measured"
    return "met" if speed >= bar else "missed"


def _choice_summary(suite: Suite, picks: Sequence[Choice], baseline: Baseline) -> str:
    def row(product: str, band: str, group: Sequence[Choice]) -> list[str]:
        worst = max(group, key=lambda choice: choice.loss)
        return [
            product,
            band,
            _ratio(baseline.mean_speed(choice.chosen for choice in group)),
            _ratio(baseline.mean_speed(choice.best for choice in group)),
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
    return _table(
        f"{suite.name}: the planner's choice and the best kernel, as speed against {baseline.name}",
        ["", "band", "choice", "best", "mean loss", "worst loss"],
        (cells for product, own in by_product.items() for cells in rows(product, own)),
    )


def _worst_choices(suite: Suite, picks: Sequence[Choice]) -> str:
    def row(choice: Choice) -> list[str]:
        kernels = (f"{r.kernel} ({r.microseconds:.1f})" for r in (choice.chosen, choice.best))
        return [str(choice.chosen.case), choice.product, f"{choice.loss - 1:.1%}", *kernels]

    worst = sorted((choice for choice in picks if choice.loss > 1), key=lambda choice: -choice.loss)
    return _table(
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

    return _table(
        f"{suite.name}: µs, and speed against {baseline.name}",
        ["case", "candidate", "measured", "estimated cycles", ""],
        map(row, results),
    )


def _means(results: Sequence[Result], baselines: Sequence[Baseline]) -> str:
    means = " / ".join(_ratio(baseline.mean_speed(results)) for baseline in baselines)
    return means if all(result.status == "ok" for result in results) else f"{means} *"


def _microseconds_and_means(results: Sequence[Result], baselines: Sequence[Baseline]) -> str:
    times = [result.microseconds for result in results if result.status == "ok"]
    mean = f"{statistics.geometric_mean(times):.1f}" if times else "-"
    return f"{mean} ({_means(results, baselines)})"


def _cell(result: Result, baseline: Baseline) -> str:
    if result.status != "ok":
        return result.status
    bandwidth = f", {result.rate / 1e3:.0f} GB/s" if result.bytes_moved else ""
    return f"{result.microseconds:.1f} ({_ratio(baseline.speed(result))}{bandwidth})"


def _ratio(speed: float | None) -> str:
    return "-" if speed is None else f"{speed:.3f}"


def _table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns are padded, as the same text goes to the terminal."""
    body = list(rows)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    lines = (
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in (header, ["-" * width for width in widths], *body)
    )
    return "\n".join([caption, "", *lines])
