"""The grouped suites on tiny shapes: what they check and report, never how fast anything is."""

import json

import pytest

import mirgemm
from benchmarks import grouped, timing
from benchmarks.__main__ import main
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


def test_the_skewed_suite_runs_each_routing(run, device):
    status, results = run("skewed", "--device", device)
    assert status == 0
    assert {result["status"] for result in results} == {"ok"}
    assert {result["case"]["band"] for result in results} == {"zipf", "one", "eighth"}


def test_rows_past_the_last_offset_must_be_zero(run, monkeypatch):
    multiply = mirgemm.fp8_grouped_mm

    def unwritten(*arguments):
        y = multiply(*arguments)
        y[-1] = 1
        return y

    monkeypatch.setattr(mirgemm, "fp8_grouped_mm", unwritten)
    status, results = run("skewed", "--device", "cpu", "--band", "eighth", "--contender", "row")
    assert status == 1
    assert [(r["contender"], r["status"]) for r in results] == [("row", "wrong"), ("bf16", "ok")]


def test_each_routing_deals_rows_as_it_says():
    def sizes(routing):
        return grouped.Shape(8, 4096, 1, 1, routing).sizes().sort(descending=True).values.tolist()

    assert sizes("even") == pytest.approx([4096] * 8, rel=0.05)
    assert sizes("one") == [32768] + [0] * 7
    assert sum(sizes("eighth")) == 4096
    assert sizes("eighth") == pytest.approx([512] * 8, rel=0.15)
    zipf = sizes("zipf")
    assert sum(zipf) == 32768
    assert zipf == pytest.approx([zipf[0] / rank for rank in range(1, 9)], rel=0.1)
