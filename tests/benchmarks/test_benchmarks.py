"""The benchmarks on tiny shapes: what they check and report, never how fast anything is."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import mirgemm
from benchmarks import peers, runner, screening, tables, timing
from benchmarks.__main__ import main
from benchmarks.contender import Contender, Work
from benchmarks.operands import BF16, BLOCK, GROUP, GROUP_M_MAJOR, ROW, Operands, Weights
from benchmarks.products import Product
from benchmarks.results import Case, Result
from benchmarks.runner import Method, run_case
from benchmarks.suites import SUITES
from benchmarks.timing import Conditions
from mirgemm import _kernels

CPU = torch.device("cpu")
TINY = ["--shape", "384x512", "--rounds", "1", "--rotate-mb", "1"]


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_HOST_BATCH_CALLS", 2)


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


def test_the_planner_suite_screens_every_candidate_and_times_a_few(
    device: str, tmp_path: Path
) -> None:
    filters = ["--m", "3", "--contender", "block", "--finalists", "1"]
    status, results = run(tmp_path, "planner", "--device", device, *filters)
    (screened,) = json.loads((tmp_path / "results.json").read_text())["screenings"]
    operands = Operands(3, Weights(384, 512, torch.device(device), rotation_bytes=1))
    x, w = operands.x(GROUP), operands.weights.copies(BLOCK)[0]
    plan = _kernels.plan(x.values, w.values, x.scale, w.scale, x_block=x.block, w_block=w.block)

    assert status == 0
    assert {c["kernel"]: c["estimated_cycles"] for c in screened["candidates"]} == {
        c.name: c.cycles for c in plan.candidates if c.obstacle is None
    }
    fastest = screened["candidates"][0]
    assert fastest["single_microseconds"] > 0
    assert fastest["burst_microseconds"] > 0
    assert {r["kernel"]: r["is_choice"] for r in results if not r["is_peer"]} == {
        fastest["kernel"]: False,
        plan.kernel: True,
    }


def test_the_planner_suite_shares_no_shape_and_no_m_with_the_dense_suite() -> None:
    assert not set(SUITES["planner"].shapes) & set(SUITES["dense"].shapes)
    assert not set(SUITES["planner"].rows) & set(SUITES["dense"].rows)


def test_a_glob_that_matches_no_kernel_leaves_the_baseline(tmp_path: Path) -> None:
    _, results = run(tmp_path, "planner", "--device", "cpu", "--m", "3", "--kernel", "nothing")
    assert [result["contender"] for result in results] == ["ruler"]


def test_a_candidate_runs_on_its_own_kernel_and_is_not_planned_again(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    plan = _kernels.plan
    monkeypatch.setattr(mirgemm, "fp8_mm", lambda *args: plan(*args).kernel)
    operands = Operands(3, Weights(64, 64, CPU, rotation_bytes=1))
    candidates = Product("row", ROW, ROW).candidates("*", operands)
    monkeypatch.delattr(_kernels, "plan")
    timings = timing.time_together([c.warm_up(operands) for c in candidates], CPU, 1, Conditions())
    assert [f"row/{each.rerun()}" for each in timings] == [c.name for c in candidates]


def test_screening_passes_on_the_fastest_the_choice_and_a_refusal(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    single = {"lucky": 1.0, "best": 2.0, "second": 2.5, "choice": 8.0, "hopeless": 9.0}
    burst = {"lucky": 2.0, "best": 1.0, "second": 1.5}

    def prepare(name: str, operands: Operands) -> Work:
        if name == "broken":
            raise RuntimeError("launch failed")
        return Work([list], float, 0, kernel=name)

    def time_briefly(works: Sequence[Any], device: Any, calls: int, rounds: int) -> list[float]:
        return [(single if calls == 1 else burst)[work.kernel] for work in works]

    monkeypatch.setattr(screening, "time_briefly", time_briefly)
    candidates = [
        Contender(name, partial(prepare, name), is_choice=name == "choice")
        for name in [*single, "broken"]
    ]
    kept, times = screening.screen(candidates, Operands(1, Weights(1, 1, CPU, 1)), 2)
    assert [candidate.name for candidate in kept] == ["best", "second", "choice", "broken"]
    assert [(each.kernel, each.burst_microseconds) for each in times] == [
        ("best", 1e6),
        ("second", 1.5e6),
        ("lucky", 2e6),
        ("choice", None),
        ("hopeless", None),
    ]


def test_screened_works_take_turns_through_the_copies() -> None:
    used: list[int] = []
    work = Work([partial(used.append, copy) for copy in range(5)], float, 0)
    assert len(timing.time_briefly([work] * 3, CPU, calls_each=2, rounds=1)) == 3
    assert used == [0, 1, 2, 3, 4, 0]


def test_the_host_suite_runs_each_product_under_both_modes(device: str, tmp_path: Path) -> None:
    status, results = run(tmp_path, "host", "--device", device, "--m", "16")
    names = ["row", "block", "weight_only_row", "weight_only_block", "token", "group", "bf16"]
    assert status == 0
    assert [(r["case"]["grad_mode"], r["contender"], r["status"]) for r in results] == [
        (mode, name, "ok") for mode in ("no_grad", "inference_mode") for name in names
    ]


def test_the_host_suite_calls_as_a_user_does(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    fp8_mm = mirgemm.fp8_mm
    seen = set()

    def spy(x: torch.Tensor, w: torch.Tensor, *scales: Any, **keywords: Any) -> torch.Tensor:
        assert not torch.is_grad_enabled()
        assert not w.is_inference()
        seen.add((torch.is_inference_mode_enabled(), x.is_inference(), *keywords))
        return fp8_mm(x, w, *scales, **keywords)

    monkeypatch.setattr(mirgemm, "fp8_mm", spy)
    status, _ = run(tmp_path, "host", "--device", "cpu", "--contender", "token")
    assert status == 0
    assert seen == {(False, False, "act_quant"), (True, True, "act_quant")}


@pytest.mark.parametrize("suite", ["dense", "planner"])
def test_apart_puts_a_kernel_before_every_call_and_is_recorded(
    suite: str, device: str, tmp_path: Path
) -> None:
    steps: list[str] = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.Tensor.neg_:
                steps.append("spacer")
            elif func in (torch.ops.mirgemm.fp8_mm.default, torch._scaled_mm, F.linear):
                steps.append("product")
            return func(*args, **(kwargs or {}))

    with Recorder():
        filters = ["--m", "16", "--contender", "row"]
        if (suite, device) == ("planner", "cpu"):  # where PyTorch 2.11 refuses row scales
            filters += ["--kernel", "cpu_*"]
        status, _ = run(tmp_path, suite, "--device", device, "--apart", *filters)
    assert status == 0
    assert steps
    assert steps == ["spacer", "product"] * (len(steps) // 2)
    assert json.loads((tmp_path / "results.json").read_text())["setup"]["apart"] is True


@pytest.mark.parametrize("suite", ["cpu", "host", "planner"])
def test_a_wrong_product_fails_the_run(
    suite: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    fp8_mm = mirgemm.fp8_mm
    monkeypatch.setattr(mirgemm, "fp8_mm", lambda *args, **kwargs: fp8_mm(*args, **kwargs) * 1.01)
    status, _ = run(tmp_path, suite, "--device", "cpu", "--m", "4", "--contender", "block")
    assert status == 1
    assert re.search(f"WRONG: {suite} 4×384×512 .*block", capsys.readouterr().out)


@pytest.mark.parametrize(
    "arguments",
    [
        ["sparse"],
        ["cpu", "--shape", "64"],
        ["cpu", "--m", "0"],
        ["cpu", "--contender", "nobody"],
        ["host", "--device", "cpu", "--apart"],
    ],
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
    results = run_case(case, [*contenders, peers.BF16], operands, Method(rounds=1), Conditions())
    assert [result.status for result in results] == ["refused", "wrong", "ok"]
    assert results[0].message == "M is too small"
    assert not any(result.is_failure for result in results)


def test_copies_of_a_weight_fill_the_rotation() -> None:
    weights = Weights(10, 100, CPU, rotation_bytes=4500)
    assert len({copy.values.data_ptr() for copy in weights.copies(ROW)}) == 5
    assert len({copy.values.data_ptr() for copy in weights.copies(BF16)}) == 3


def test_a_small_weight_has_fewer_copies_and_is_evicted_instead(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    assert len(Weights(10, 100, CPU, rotation_bytes=10**6).copies(ROW)) == 256
    evicted = []

    def spy(*arguments: Any) -> list[timing.Timing]:
        evicted.append(arguments[-1].eviction_bytes)
        return timing.time_together(*arguments)

    monkeypatch.setattr(runner, "time_together", spy)
    shapes = ["--shape", "61x64", "62x64", "--m", "1", "--rotate-mb", "1"]
    assert main(["cpu", *shapes, "--rounds", "1", "--out", str(tmp_path)]) == 0
    assert evicted == [10**6, 0]


def test_every_nth_case_is_kept_and_peers_can_be_left_out(tmp_path: Path) -> None:
    _, results = run(tmp_path, "dense", "--device", "cpu", "--every", "3", "--no-peers")
    assert {result["case"]["m"] for result in results} == {1, 256}
    assert {result["contender"] for result in results if result["is_peer"]} == {"ruler", "bf16"}


def test_results_are_written_as_they_come_and_outlast_an_interrupt(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    journal = []

    def interrupted(case: Case, *arguments: Any) -> list[Result]:
        if case.m > 1:
            journal.extend((tmp_path / "unfinished.jsonl").read_text().splitlines())
            raise KeyboardInterrupt
        return run_case(case, *arguments)

    monkeypatch.setattr(runner, "run_case", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, "cpu")
    assert len(journal) == 4
    reported = json.loads((tmp_path / "results.json").read_text())["results"]
    assert reported == [json.loads(line) for line in journal]


def test_m_major_scales_differ_only_in_layout() -> None:
    operands = Operands(5, Weights(1, 300, CPU, rotation_bytes=1))
    assert operands.x(GROUP_M_MAJOR).scale.stride() == (1, 5)
    assert torch.equal(operands.x(GROUP_M_MAJOR).exact(), operands.x(GROUP).exact())


def timed(m: int, contender: str, microseconds: float, **fields: Any) -> Result:
    case = Case("suite", "decode", m, 64, 64)
    return replace(Result(case, contender, "ok", microseconds=microseconds), **fields)


def cells(text: str, table: int = 0) -> list[list[str]]:
    """The body of one of the text's tables, each of which follows a caption."""
    rows = text.split("\n\n")[2 * table + 1].splitlines()[2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_summary_takes_geometric_means_of_the_cases_that_ran() -> None:
    results = [
        *(timed(m, "bf16", 8) for m in (1, 2, 3)),
        timed(1, "ours", 1),
        timed(2, "ours", 16),
        timed(3, "ours", 0.1, status="wrong"),
    ]
    assert cells(tables.summary(SUITES["portable"], results))[1] == ["ours", "2.000 *"]


def test_the_host_summary_gives_microseconds_too() -> None:
    results = [timed(1, "bf16", 20), timed(1, "row", 16)]
    assert cells(tables.summary(SUITES["host"], results))[1] == ["row", "16.0 (1.250)"]


def test_conversions_compare_bytes_per_second() -> None:
    results = [timed(0, "copy", 10, bytes_moved=400), timed(0, "row", 10, bytes_moved=300)]
    assert cells(tables.summary(SUITES["quantize"], results))[1] == ["row", "0.750"]


def test_candidate_summary_says_how_far_the_choice_is_from_the_best() -> None:
    results = [
        *(timed(m, "ruler", 11) for m in (1, 2)),
        timed(1, "row/a", 10, kernel="a", is_choice=True),
        timed(1, "row/b", 20, kernel="b"),
        timed(2, "row/a", 12.1, kernel="a", is_choice=True),
        timed(2, "row/b", 10, kernel="b"),
        timed(1, "block/a", 11, kernel="a", is_choice=True),
        timed(1, "block/c", 10, kernel="c"),
    ]
    summary = tables.summary(SUITES["planner"], results)
    assert cells(summary) == [
        ["row", "decode", "1.000", "1.100", "10.0%", "21.0% at 2×64×64"],
        ["block", "decode", "1.000", "1.100", "10.0%", "10.0% at 1×64×64"],
        ["all", "decode", "1.000", "1.100", "10.0%", "21.0% at 2×64×64"],
    ]
    assert cells(summary, table=1) == [
        ["2×64×64", "row", "21.0%", "a (12.1)", "b (10.0)"],
        ["1×64×64", "block", "10.0%", "a (11.0)", "c (10.0)"],
    ]
