"""Refitting the cost model, to times that a model with other constants would have given."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from benchmarks import refit
from benchmarks.results import Screened, Screening
from benchmarks.runner import Method, maker_of_operands
from benchmarks.suites import SUITES
from mirgemm import _kernels

CSRC = Path(__file__).parents[2] / "csrc"
HOPPER = [kernel.name for kernel in _kernels.catalogue() if kernel.name.startswith("sm90")]


@pytest.fixture
def constants():
    built = _kernels.cost_constants()
    yield built
    for name, value in built.items():
        _kernels.set_cost_constant(name, value)


def pretend_to_measure(path, suite, product, every):
    operands_of = maker_of_operands(torch.device("meta"), Method(rotation_bytes=1))
    product = next(each for each in SUITES[suite].products if each.name == product)
    screenings = []
    for case, shape in list(SUITES[suite].cases().items())[::every]:
        estimates = product.estimator(operands_of(case, shape))(HOPPER)
        times = [Screened(name, 0, 0, each.cycles / 1755) for name, each in estimates.items()]
        screenings.append(asdict(Screening(case, product.name, times)))
    path.write_text(json.dumps({"screenings": screenings, "results": []}))


def test_it_finds_a_constant_that_has_moved(constants, tmp_path):
    moved = 1.3 * constants["kPlainColumnCycles"]
    _kernels.set_cost_constant("kPlainColumnCycles", moved)
    pretend_to_measure(tmp_path / "results.json", "other", "row", every=1)
    races = list(refit.read_races(tmp_path / "results.json"))

    fitted = refit.refit(races, constants, steps=4)
    assert fitted["kPlainColumnCycles"] == pytest.approx(moved, rel=0.1)
    assert fitted["kStreamStepCycles"] == constants["kStreamStepCycles"]
    before, after = (refit.linearize(races, values) for values in (constants, fitted))
    assert after.errors.norm() < before.errors.norm() / 2


@pytest.mark.parametrize(("suite", "product"), [("grouped", "token"), ("tiled", "tiled_mm")])
def test_times_that_match_the_model_change_nothing(constants, tmp_path, capsys, suite, product):
    pretend_to_measure(tmp_path / "results.json", suite, product, every=3)
    assert refit.main([str(tmp_path / "results.json"), "--steps=1"]) == 0
    assert _kernels.cost_constants() == pytest.approx(constants, rel=5e-3)
    assert "loses 0.0% on average" in capsys.readouterr().out


def test_it_moves_only_the_constants_that_are_named(constants, tmp_path):
    _kernels.set_cost_constant("kPlainColumnCycles", 1.3 * constants["kPlainColumnCycles"])
    pretend_to_measure(tmp_path / "results.json", "other", "row", every=4)
    _kernels.set_cost_constant("kPlainColumnCycles", constants["kPlainColumnCycles"])
    assert refit.main([str(tmp_path / "results.json"), "--steps=1", "--only", "kPlainCol*"]) == 0
    fitted = _kernels.cost_constants()
    assert [name for name in constants if fitted[name] != constants[name]] == ["kPlainColumnCycles"]


def test_each_constant_has_one_place_in_the_source(constants):
    sources = "".join(source.read_text() for source in CSRC.rglob("*.cpp"))
    found = re.findall(r"MIRGEMM_FITTED\((\w+), ([^)]+)\)", sources)
    assert sorted((name, float(value)) for name, value in found) == sorted(constants.items())


def test_new_values_replace_the_old_ones(tmp_path):
    (tmp_path / "cost.cpp").write_text("// why\nMIRGEMM_FITTED(kA, 1.5);\nMIRGEMM_FITTED(kB, 7);\n")
    refit.write_constants({"kA": 40300.0, "kB": 0.25}, tmp_path)
    expected = "// why\nMIRGEMM_FITTED(kA, 40300);\nMIRGEMM_FITTED(kB, 0.25);\n"
    assert (tmp_path / "cost.cpp").read_text() == expected
