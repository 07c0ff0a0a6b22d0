"""One figure for a run, with a panel for each suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Baseline, Result, Screening, bands_of, group_by
from benchmarks.suites import Suite

_COLORS = colormaps["tab20"]


def plot(
    results: Mapping[Suite, Sequence[Result]], screenings: Sequence[Screening], path: Path
) -> None:
    figure = Figure(figsize=(11, 4 * len(results)), layout="constrained")
    for index, (suite, own) in enumerate(results.items()):
        axes = figure.add_subplot(len(results), 1, index + 1)
        if suite.candidates is None:
            _draw_speeds(axes, own, Baseline(suite.baselines[0].name, own))
        else:
            _draw_estimates(axes, [s for s in screenings if s.case.suite == suite.name])
        axes.set_title(f"{suite.name} ({suite.device})")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    figure.savefig(path, dpi=110)


def _draw_speeds(axes: Axes, results: Sequence[Result], baseline: Baseline) -> None:
    bands = bands_of(results)
    contenders = group_by(results, lambda result: result.contender)
    del contenders[baseline.name]
    width = 1 / (len(contenders) + 1)
    for index, (contender, own) in enumerate(contenders.items()):
        by_band = group_by(own, lambda result: result.case.band)
        axes.bar(
            [position - 0.5 + (index + 1) * width for position in range(len(bands))],
            [baseline.mean_speed(by_band[band]) or 0 for band in bands],
            width,
            label=contender,
            color=_COLORS(index),
            hatch="//" if own[0].is_peer else None,
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(bands)), bands)
    axes.set_ylabel(f"speed against {baseline.name}")


def _draw_estimates(axes: Axes, screenings: Sequence[Screening]) -> None:
    """A perfect cost model would draw one level line."""
    for product, own in group_by(screenings, lambda screening: screening.product).items():
        points = [
            (candidate.burst_microseconds, candidate.estimated_cycles)
            for screening in own
            for candidate in screening.candidates
            if candidate.burst_microseconds and candidate.estimated_cycles
        ]
        axes.scatter(
            [microseconds for microseconds, _ in points],
            [cycles / microseconds for microseconds, cycles in points],
            s=4,
            label=product,
        )
    axes.set(xlabel="screened µs", ylabel="estimated cycles per screened µs")
    if any(screening.candidates for screening in screenings):
        axes.set_xscale("log")
