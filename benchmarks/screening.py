"""A cheap first look at a product's candidates, to find the few that are worth timing well."""

import random
from collections.abc import Sequence

from benchmarks.contender import Contender, OnDevice, Work
from benchmarks.results import Screened
from benchmarks.timing import time_briefly

# A candidate gets no burst if its single call takes this many times as long as the fastest.
_HOPELESS_RATIO = 3
_BURST_CALLS = 4


def screen(
    candidates: Sequence[Contender], operands: OnDevice, finalist_count: int
) -> tuple[list[Contender], list[Screened]]:
    """Returns the candidates that go on, and the times of all that ran, fastest first.

    Besides the finalists, the planner's choice goes on, and so does any candidate that refuses
    the case, so that it is reported.
    """
    works: dict[Contender, Work] = {}
    for candidate in random.sample(candidates, len(candidates)):
        try:
            works[candidate] = candidate.warm_up(operands)
        except RuntimeError:
            continue
    if not works:
        return list(candidates), []

    def microseconds(group: Sequence[Contender], calls: int, rounds: int) -> dict[Contender, float]:
        seconds = time_briefly([works[each] for each in group], operands.device, calls, rounds)
        return {candidate: each * 1e6 for candidate, each in zip(group, seconds, strict=True)}

    single = microseconds(list(works), calls=1, rounds=2)
    limit = _HOPELESS_RATIO * min(single.values())
    burst = microseconds([c for c in works if single[c] <= limit], _BURST_CALLS, rounds=3)

    ranking = sorted(works, key=lambda c: (c not in burst, burst.get(c, single[c])))
    dropped = {candidate for candidate in ranking[finalist_count:] if not candidate.is_choice}
    times = [
        Screened(works[c].kernel, works[c].estimated_cycles, single[c], burst.get(c))
        for c in ranking
    ]
    return [candidate for candidate in candidates if candidate not in dropped], times
