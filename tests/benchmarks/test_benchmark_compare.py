"""The comparison of two builds."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import mirgemm
from benchmarks import compare, comparison
from benchmarks.results import Case, Result

BUILD = Path(mirgemm.__file__).parents[1]

SPOILER = """
_right = tiled_mm
tiled_mm = lambda *args, **kwargs: _right(*args, **kwargs) * 1.5
# The suites must load beside 0.1.0, which has only these.
_released = "fp8_mm fp8_grouped_mm tiled_mm quantize dequantize quantize_model explain __version__"
for _name in set(__all__) - {*_released.split(), "Fp8Linear", "Fp8Experts", "Plan"}:
    globals().pop(_name, None)
"""


def test_each_process_runs_its_own_build_on_the_same_cases(tmp_path, capsys):
    shutil.copytree(BUILD / "mirgemm", spoilt := tmp_path / "mirgemm")
    with (spoilt / "__init__.py").open("a") as file:
        file.write(SPOILER)
    tiny = "cpu tiled --device cpu --band M=4 fp32 --shape 64x128 --m 4 --rounds 2 --rotate-mb 1"
    assert compare.main([str(BUILD), str(tmp_path), *tiny.split(), "--out", str(tmp_path)]) == 1

    old, new = (
        list(map(Result.from_json, (tmp_path / f"{name}.jsonl").read_text().splitlines()))
        for name in ("old", "new")
    )
    assert [(r.case, r.contender) for r in old] == [(r.case, r.contender) for r in new]
    assert [r.error for r in old[:4]] == [r.error for r in new[:4]]
    assert [r.contender for r in old + new if r.status != "ok"] == ["tiled_mm"]
    printed = capsys.readouterr().out
    assert printed == (tmp_path / "comparison.md").read_text()
    assert "new build: WRONG: tiled 4×64×128 fp32 tiled_mm" in printed
    assert "of 3 bands" in printed


def test_a_folder_without_a_build_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        compare.main([str(BUILD), str(tmp_path)])


def test_neither_build_always_goes_first():
    turns = []

    class Worker(str):
        def listen(self):
            return turns.count(self) < 4

        def take_turn(self):
            turns.append(self)
            return self.listen()

    compare.take_turns([Worker("A"), Worker("B")])
    assert "".join(turns) == "ABBAABBA"


def test_a_band_is_slower_by_the_mean_of_its_cases_and_a_peer_never_is():
    times = {("decode", "row"): (2, 0.5), ("mid", "row"): (1.0404, 1), ("mid", "ruler"): (2, 2)}
    times["mid", "block"] = 1.009, 1.009
    new = [
        Result(Case("dense", band, m, 8, 8), name, "ok", name == "ruler", microseconds=time)
        for (band, name), own in times.items()
        for m, time in enumerate(own, 1)
    ]
    lines = comparison.describe([replace(r, microseconds=1) for r in new], new).splitlines()
    assert lines[-2:] == ["1 of 3 bands are over 1% slower, in 4 cases", "- dense mid row: 2.0%"]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert ["row", "1.000", "0.980"] in rows
    assert ["ruler (peer)", "-", "0.500"] in rows
    assert rows[4][:3] == ["dense 1×8×8", "row", "0.500"]
