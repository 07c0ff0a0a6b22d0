"""The grouped suites on tiny shapes: what they check and report, never how fast anything is."""

import json

import pytest

import mirgemm
from benchmarks import grouped, tables, timing
from benchmarks.__main__ import main
from benchmarks.results import Result
from benchmarks.suites import SUITES

TINY = ["--experts", "5", "--m", "7", "--shape", "256x384", "--rounds", "1", "--rotate-mb", "1"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)

    def run(*arguments):
        status = main([*arguments, *TINY, "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "results.json").read_text())["results"]

    return run


def test_every_product_runs_beside_bf16(run, device):
    status, results = run("grouped", "--device", device)
    right = {result["contender"] for result in results if result["status"] == "ok"}
    assert status == 0
    assert right >= {"bf16", *(product.name for product in SUITES["grouped"].products)}


def test_candidates_are_forced_in_turn(run, device):
    filters = ["--contender", "block", "--kernel", "*"]
    status, results = run("grouped_candidates", "--device", device, *filters)
    ours = [result for result in results if not result["is_peer"]]
    assert status == 0
    assert len({result["kernel"] for result in ours}) == len(ours) > 1
    assert sum(result["is_choice"] for result in ours) == 1


def test_a_row_with_the_wrong_expert_fails_the_run(run, monkeypatch):
    multiply = mirgemm.fp8_grouped_mm

    def shifted(x, w, offsets, *scales):
        offsets = offsets.clone()
        offsets[0] += 1
        return multiply(x, w, offsets, *scales)

    monkeypatch.setattr(mirgemm, "fp8_grouped_mm", shifted)
    status, results = run("grouped", "--device", "cpu", "--contender", "row")
    assert status == 1
    assert [r["contender"] for r in results if r["status"] == "wrong"] == ["row"]


@pytest.mark.parametrize(
    ("times", "cells"),
    [
        ([1] * 6, ["4.000", "2.05: met", "4.000", "1.75: met"]),
        ([2] * 6, ["2.000", "2.05: missed", "2.000", "1.75: met"]),
        ([1] * 5 + [4], ["3.175", "2.05: met", "1.000", "1.75: missed"]),
        ([1] * 5, ["4.000", "2.05: not measured", "4.000", "1.75: not measured"]),
    ],
)
def test_the_bars_are_judged_on_all_cases(times, cells):
    results = [
        Result(shape.case("grouped", "any"), name, "ok", microseconds=time, error=0)
        for shape, ours in zip(grouped.SHAPES, times, strict=False)
        for name, time in (("bf16", 4), ("row", ours))
    ]
    last_row = tables.summary(SUITES["grouped"], results).splitlines()[-1]
    assert [cell.strip() for cell in last_row.split("|")[1:-1]] == ["row", *cells]
