"""The benchmarks on tiny shapes: what they check and report, never how fast anything is."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

import mirgemm
from benchmarks import peers, tables, timing
from benchmarks.__main__ import main
from benchmarks.contender import Contender, Work
from benchmarks.operands import BF16, GROUP, GROUP_M_MAJOR, ROW, Operands, Weights
from benchmarks.results import Case, Result
from benchmarks.runner import Method, run_case
from benchmarks.suites import SUITES

CPU = torch.device("cpu")
TINY = ["--shape", "384x512", "--rounds", "1", "--rotate-mb", "1"]


@pytest.fixture(autouse=True)
def _one_call_a_sample(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)


def run(folder: Path, *arguments: str) -> tuple[int, list[dict[str, Any]]]:
    status = main([*arguments, *TINY, "--out", str(folder)])
    return status, json.loads((folder / "results.json").read_text())["results"]


def test_suites_run_and_write_three_files(device: str, tmp_path: Path) -> None:
    names = ["dense", "odd", "fine", "quantize", "portable" if device == "cuda" else "cpu"]
    status, results = run(tmp_path, *names, "--device", device, "--m", "16")
    assert status == 0
    assert list(dict.fromkeys(result["case"]["suite"] for result in results)) == names
    assert {result["status"] for result in results if result["contender"] == "bf16"} == {"ok"}
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".md", ".png"]


def test_filters_keep_the_baselines(tmp_path: Path) -> None:
    filters = ["--band", "mid", "--contender", "block*"]
    _, results = run(tmp_path, "dense", "--device", "cpu", *filters)
    assert [(result["case"]["m"], result["contender"]) for result in results] == [
        (m, name) for m in (64, 256) for name in ("block", "block_m_major", "ruler", "bf16")
    ]


def test_candidates_are_forced_in_turn_and_one_is_the_choice(tmp_path: Path) -> None:
    filters = ["--m", "3", "--contender", "row", "--kernel", "cpu_*"]
    status, results = run(tmp_path, "candidates", "--device", "cpu", *filters)
    ours = [result for result in results if not result["is_peer"]]
    assert status == 0
    assert len(ours) > 1
    assert all(result["contender"] == f"row/{result['kernel']}" for result in ours)
    (choice,) = (result for result in ours if result["is_choice"])
    assert choice["estimated_cycles"] == min(result["estimated_cycles"] for result in ours)


def test_a_wrong_product_fails_the_run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    fp8_mm = mirgemm.fp8_mm
    monkeypatch.setattr(mirgemm, "fp8_mm", lambda *args, **kwargs: fp8_mm(*args, **kwargs) * 1.01)
    status, _ = run(tmp_path, "cpu", "--m", "4", "--contender", "block")
    assert status == 1
    assert "WRONG: cpu 4×384×512 block" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [["sparse"], ["cpu", "--shape", "64"], ["cpu", "--m", "0"], ["cpu", "--contender", "nobody"]],
)
def test_bad_arguments_are_refused(arguments: list[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_peer_may_refuse_or_be_wrong(device: str) -> None:
    def refuse(operands: Operands) -> Work:
        raise RuntimeError("M is too small\nand a long explanation")

    def give_nan(operands: Operands) -> Work:
        work = peers.BF16.prepare(operands)
        return replace(work, calls=[lambda: work.calls[0]() * torch.nan])

    contenders = [Contender(f.__name__, f, is_peer=True) for f in (refuse, give_nan)]
    operands = Operands(8, Weights(64, 64, torch.device(device), rotation_bytes=1))
    case = Case("dense", "decode", 8, 64, 64)
    results = run_case(case, [*contenders, peers.BF16], operands, Method(rounds=1))
    assert [result.status for result in results] == ["refused", "wrong", "ok"]
    assert results[0].message == "M is too small"
    assert not any(result.is_failure for result in results)


def test_copies_of_a_weight_fill_the_rotation() -> None:
    weights = Weights(10, 100, CPU, rotation_bytes=4500)
    assert len({copy.values.data_ptr() for copy in weights.copies(ROW)}) == 5
    assert len({copy.values.data_ptr() for copy in weights.copies(BF16)}) == 3


def test_m_major_scales_differ_only_in_layout() -> None:
    operands = Operands(5, Weights(1, 300, CPU, rotation_bytes=1))
    assert operands.x(GROUP_M_MAJOR).scale.stride() == (1, 5)
    assert torch.equal(operands.x(GROUP_M_MAJOR).exact(), operands.x(GROUP).exact())


def timed(m: int, contender: str, microseconds: float, **fields: Any) -> Result:
    case = Case("suite", "decode", m, 64, 64)
    return replace(Result(case, contender, "ok", microseconds=microseconds), **fields)


def cells(table: str) -> list[list[str]]:
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[4:]]


def test_summary_takes_geometric_means_of_the_cases_that_ran() -> None:
    results = [
        *(timed(m, "bf16", 8) for m in (1, 2, 3)),
        timed(1, "ours", 1),
        timed(2, "ours", 16),
        timed(3, "ours", 0.1, status="wrong"),
    ]
    assert cells(tables.summary(SUITES["portable"], results))[1] == ["ours", "2.000 *"]


def test_conversions_compare_bytes_per_second() -> None:
    results = [timed(0, "copy", 10, bytes_moved=400), timed(0, "row", 10, bytes_moved=300)]
    assert cells(tables.summary(SUITES["quantize"], results))[1] == ["row", "0.750"]


def test_candidate_summary_says_how_far_the_choice_is_from_the_best() -> None:
    results = [
        *(timed(m, "ruler", 11) for m in (1, 2)),
        timed(1, "row/a", 10, is_choice=True),
        timed(1, "row/b", 20),
        timed(2, "row/a", 12.1, is_choice=True),
        timed(2, "row/b", 10),
    ]
    assert cells(tables.summary(SUITES["candidates"], results)) == [
        ["row", "decode", "1.000", "1.100", "10.0%", "21.0% at 2×64×64"]
    ]
