"""The figures that bars name, from times that are made up."""

from dataclasses import replace

import pytest

from benchmarks import tables
from benchmarks.results import Result
from benchmarks.suites import SUITES


def timed(suite, microseconds_of):
    """The baselines take 4 microseconds."""
    peers = [baseline.name for baseline in SUITES[suite].baselines]
    ours = [product.name for product in SUITES[suite].products]
    ours += [other.name for other in SUITES[suite].others if not other.is_peer]
    return [
        Result(case, name, "ok", microseconds=4 if name in peers else microseconds_of(i, case))
        for i, case in enumerate(SUITES[suite].cases())
        for name in [*peers, *ours]
    ]


def verdicts(suite, results):
    """Each bar's measured figure, without its case, and its verdict."""
    rows = tables.summary(SUITES[suite], results).splitlines()[-len(SUITES[suite].bars) :]
    return [(row.split("|")[5].split()[0], row.split("|")[7].strip()) for row in rows]


@pytest.mark.parametrize("suite", [name for name, suite in SUITES.items() if suite.bars])
def test_every_bar_covers_cases_and_contenders_of_its_suite(suite):
    assert {verdict for _, verdict in verdicts(suite, timed(suite, lambda *_: 1))} == {"met"}
    judged = {name for bar in SUITES[suite].bars for name in bar.contenders}
    slow = [
        replace(result, microseconds=1000) if result.contender in judged else result
        for result in timed(suite, lambda *_: 1)
    ]
    assert {verdict for _, verdict in verdicts(suite, slow)} == {"missed"}


@pytest.mark.parametrize(("slow", "share"), [(16, ("8.0%", "met")), (17, ("8.5%", "missed"))])
def test_the_sweep_gives_means_shares_and_worst_cases(slow, share):
    results = timed("sweep", lambda index, _: 8 if index < slow else 2)
    mean = f"{2 / 4 ** (slow / 200):.3f}", "met"
    assert verdicts("sweep", results) == [mean, mean, share, share, *[("0.500", "missed")] * 2]
    assert f"0.500 at {results[0].case}" in tables.summary(SUITES["sweep"], results)


def test_a_bar_for_a_band_takes_no_other_case():
    results = timed("other", lambda _, case: 2 if case.m > 512 else 5)
    assert verdicts("other", results) == [*[("2.000", "met")] * 3, ("0.800", "missed")]


def test_a_bar_is_judged_only_on_all_its_cases():
    results = timed("grouped", lambda *_: 1)
    case = results[0].case
    index = results.index(Result(case, "row", "ok", microseconds=1))
    results[index] = Result(case, "row", "wrong", microseconds=1)
    verdict = [verdict for _, verdict in verdicts("grouped", results)]
    assert verdict == ["incomplete", "met", "incomplete"]
