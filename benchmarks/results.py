"""Measurements, and the ratios that are drawn from them."""

import json
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Case:
    suite: str
    band: str
    m: int
    n: int
    k: int
    grad_mode: str | None = None  # given where the host's time is measured
    note: str | None = None  # what else sets it apart

    def __str__(self) -> str:
        shape = f"{self.m}×{self.n}×{self.k}" if self.m else f"{self.n}×{self.k}"
        return " ".join(filter(None, [shape, self.grad_mode, self.note]))


@dataclass(frozen=True)
class Result:
    case: Case
    contender: str
    status: Literal["ok", "refused", "wrong"]
    is_peer: bool = False
    microseconds: float = 0
    error: float | None = None  # None if there was no result, or it was not finite
    message: str | None = None
    bytes_moved: int | None = None
    kernel: str | None = None
    estimated_cycles: float | None = None
    is_choice: bool = False

    @property
    def is_failure(self) -> bool:
        return self.status != "ok" and not self.is_peer

    @property
    def rate(self) -> float:
        """Bytes per microsecond where bytes are counted, and otherwise calls."""
        return (self.bytes_moved or 1) / self.microseconds

    def describe_failure(self) -> str:
        where = f"{self.case.suite} {self.case} {self.contender}"
        return f"{self.status.upper()}: {where} ({self.kernel}): {self.message}"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Result":
        fields = json.loads(text)
        return cls(**fields | {"case": Case(**fields["case"])})


@dataclass(frozen=True)
class Screened:
    """A candidate's rough times, for one call."""

    kernel: str | None
    estimated_cycles: float | None
    single_microseconds: float
    burst_microseconds: float | None  # None if the single call was far too slow


@dataclass(frozen=True)
class Screening:
    case: Case
    product: str
    candidates: Sequence[Screened]  # fastest first


@dataclass(frozen=True)
class Choice:
    """The planner's pick for one product and case, beside the fastest finalist."""

    product: str
    chosen: Result
    best: Result

    @property
    def loss(self) -> float:
        return self.chosen.microseconds / self.best.microseconds


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def bands_of(results: Iterable[Result]) -> list[str]:
    """From the fewest rows to the most."""
    by_rows = sorted(results, key=lambda result: result.case.m)
    return list(dict.fromkeys(result.case.band for result in by_rows))


class Baseline:
    """Turns one suite's results into speeds relative to a contender's in the same case."""

    def __init__(self, name: str, results: Iterable[Result]) -> None:
        self.name = name
        self._rates = {r.case: r.rate for r in results if r.contender == name and r.status == "ok"}

    def speed(self, result: Result) -> float | None:
        if result.status != "ok" or result.case not in self._rates:
            return None
        return result.rate / self._rates[result.case]

    def speeds(self, results: Iterable[Result]) -> dict[Result, float]:
        """In the cases that both ran."""
        return {result: speed for result in results if (speed := self.speed(result)) is not None}

    def mean_speed(self, results: Iterable[Result]) -> float | None:
        """The geometric mean over the cases that both ran."""
        speeds = self.speeds(results).values()
        return statistics.geometric_mean(speeds) if speeds else None


def choices(results: Sequence[Result]) -> list[Choice]:
    """Candidates are named ``product/kernel``."""
    timed = (result for result in results if result.status == "ok")
    rivals = group_by(timed, lambda result: (result.case, result.contender.partition("/")[0]))
    return [
        Choice(product, chosen, min(group, key=lambda result: result.microseconds))
        for (_, product), group in rivals.items()
        for chosen in group
        if chosen.is_choice
    ]
