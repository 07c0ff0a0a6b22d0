"""Each checkpoint's two engines side by side, and whether mirgemm's reached the bars."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.markdown import ratio, table
from benchmarks.serve.cases import CASES, ERROR_BOUND, OURS, ROOM_BAR, THEIRS

FAILURES = "wrong", "incomplete"
_ROOM = "room for the cache, GiB"


@dataclass
class Measured:
    """One engine's results, by the names of the cases."""

    checkpoint: str
    contender: str
    seconds: dict[str, list[float]] = field(default_factory=dict)
    log_probabilities: dict[str, list[float]] = field(default_factory=dict)
    room_bytes: int | None = None


def rows_of(results: Sequence[Measured]) -> list[list[str]]:
    """Each ends with its verdict."""
    theirs = {result.checkpoint: result for result in results if result.contender == THEIRS}
    return [
        [ours.checkpoint, *row]
        for ours in results
        if ours.contender == OURS
        for row in _compare(ours, theirs[ours.checkpoint])
    ]


def describe(rows: Sequence[Sequence[str]]) -> str:
    header = ["checkpoint", "case", OURS, THEIRS, "ratio", "error", "bar", ""]
    return table("serve: against vLLM's own FP8 path, and the bars for an H100", header, rows)


def _compare(ours: Measured, theirs: Measured) -> Iterator[list[str]]:
    both = ours, theirs
    for case in CASES:
        title = f"{case.name}, ms"
        if not all(case.name in each.seconds for each in both):
            yield _incomplete(title, case.bar)
            continue
        own, other = (statistics.median(each.seconds[case.name]) * 1e3 for each in both)
        actual, expected = (each.log_probabilities[case.name] for each in both)
        error = math.dist(actual, expected) / math.sqrt(len(expected))
        verdict = _verdict(other / own, case.bar) if error <= ERROR_BOUND else "wrong"
        figures = f"{own:.3f}", f"{other:.3f}", ratio(other / own), f"{error:.3f}"
        yield [title, *figures, f"{case.bar:.2f}", verdict]
    if ours.room_bytes is None or theirs.room_bytes is None:
        yield _incomplete(_ROOM, ROOM_BAR)
        return
    own, other = ours.room_bytes / 2**30, theirs.room_bytes / 2**30
    figures = f"{own:.2f}", f"{other:.2f}", ratio(own / other), "-"
    yield [_ROOM, *figures, f"{ROOM_BAR:.2f}", _verdict(own / other, ROOM_BAR)]


def _verdict(value: float, bar: float) -> str:
    return "met" if value >= bar else "missed"


def _incomplete(title: str, bar: float) -> list[str]:
    return [title, *"----", f"{bar:.2f}", "incomplete"]
