"""The tiled_mm suites on tiny shapes: what they check and report, never how fast anything is."""

import json

import pytest
import torch

import mirgemm
from benchmarks import tables, tiled, timing
from benchmarks.__main__ import main
from benchmarks.results import Result
from benchmarks.suites import SUITES


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)

    def run(*arguments):
        status = main([*arguments, "--m", "64", "--rounds", "1", "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "results.json").read_text())["results"]

    return run


def test_every_mode_runs_beside_matmul(run, device):
    status, results = run("tiled", "--device", device)
    assert status == 0
    assert [(r["case"]["band"], r["contender"], r["status"]) for r in results] == [
        (mode, name, "ok") for mode in tiled.MODES for name in ("tiled_mm", "matmul")
    ]
    assert torch.get_float32_matmul_precision() == "highest"


def test_candidates_are_forced_in_turn(run, device):
    status, results = run("tiled_candidates", "--device", device, "--band", "fp32", "--kernel", "*")
    ours = [result for result in results if not result["is_peer"]]
    assert status == 0
    assert len({result["kernel"] for result in ours}) == len(ours) > 1
    assert sum(result["is_choice"] for result in ours) == 1


def test_float32_is_held_to_float32s_error(run, monkeypatch):
    tiled_mm = mirgemm.tiled_mm
    monkeypatch.setattr(mirgemm, "tiled_mm", lambda *a, **kw: tiled_mm(*a, **kw) * (1 + 2e-6))
    status, results = run("tiled", "--device", "cpu")
    assert status == 1
    assert [r["case"]["band"] for r in results if r["status"] == "wrong"] == ["fp32"]


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("a @ b.mT", [(7, 1), (7, 1)]), ("a @ b", [(7, 1), (1, 5)]), ("a.mT @ b", [(1, 3), (1, 5)])],
)
def test_operands_lie_as_their_layout_says(layout, strides):
    pair = tiled.Pair(tiled.Shape(3, 5, 7, 2, layout), tiled.MODES["f16"], torch.device("cpu"))
    assert (pair.a.shape, pair.b.shape) == ((2, 3, 7), (2, 5, 7))
    assert [pair.a.stride()[1:], pair.b.stride()[1:]] == strides


def test_a_bar_is_judged_only_on_all_its_cubes():
    times = {"fp32": [1, 1, 1, 81], "tf32": [3, 3, 3, 3], "bf16": [1, 1, 1]}
    results = [
        Result(shape.case("tiled", mode), name, "ok", microseconds=time, error=0)
        for mode, own in times.items()
        for shape, ours in zip(tiled.CUBES, own, strict=False)
        for name, time in (("tiled_mm", ours), ("matmul", 3))
    ]
    rows = tables.summary(SUITES["tiled"], results).splitlines()[-len(SUITES["tiled"].bars) :]
    assert [[cell.strip() for cell in row.split("|")[5:-1]] for row in rows] == [
        ["1.000", "2.00", "missed"],
        ["3.000 at 512×512×512 fp32", "1.50", "met"],
        ["1.000", "0.95", "met"],
        ["3.000", "0.95", "incomplete"],
    ]
