"""Times mirgemm beside its peers, and writes results.json, results.md and results.png.

Every result that is timed in rounds is checked. The exit status is 1 if one of mirgemm's was wrong
or missing.
"""

import sys
from collections.abc import Sequence

from benchmarks import options
from benchmarks.interrupts import exit_on_sigterm
from benchmarks.report import describe_setup, report
from benchmarks.results import Result, Screening
from benchmarks.runner import run_suites
from benchmarks.suites import Suite


def main(argv: Sequence[str] | None = None) -> int:
    suites, method, folder = options.parse(argv, __doc__)
    setup = describe_setup(method)
    folder.mkdir(parents=True, exist_ok=True)
    results: dict[Suite, list[Result]] = {}
    screenings: list[Screening] = []
    # What was measured before a device fault or an interrupt is still worth having. The journal is
    # for a process that is killed outright.
    journal = folder / "unfinished.jsonl"
    try:
        with journal.open("w", buffering=1) as lines:
            for suite, timed, screened in run_suites(suites, method):
                results.setdefault(suite, []).extend(timed)
                screenings += screened
                lines.writelines(f"{result.to_json()}\n" for result in timed)
    finally:
        if results:
            report(results, screenings, setup, folder)
        journal.unlink(missing_ok=True)
    return int(any(result.is_failure for own in results.values() for result in own))


if __name__ == "__main__":
    exit_on_sigterm()
    sys.exit(main())
