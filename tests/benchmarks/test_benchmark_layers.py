"""The suites of whole models, at a tiny size."""

import json
from functools import partial

import pytest
import torch

import mirgemm
from benchmarks import timing
from benchmarks.__main__ import main

pytest.importorskip("transformers")


@pytest.fixture
def run(tmp_path, monkeypatch, fresh_compiler):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)

    def run(suite, *arguments):
        tiny = ["--shape", "384x128", "--rounds", "1", "--rotate-mb", "1", "--m", "3"]
        status = main([suite, *tiny, *arguments, "--out", str(tmp_path)])
        results = json.loads((tmp_path / "results.json").read_text())["results"]
        return status, {result["contender"]: result["status"] for result in results}

    return run


@pytest.mark.parametrize("suite", ["layers", "layers_eager", "generate", "generate_moe", "flux"])
def test_the_recipes_are_timed_and_checked(run, suite, device, monkeypatch):
    # Inductor would take a minute, and test_layers_compiled.py covers it.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert run(suite, "--device", device) == (0, {"row": "ok", "block": "ok", "bf16": "ok"})


def test_stock_pytorch_comes_on_request_and_a_wrong_result_fails(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    forward = mirgemm.Fp8Linear.forward
    monkeypatch.setattr(mirgemm.Fp8Linear, "forward", lambda layer, x: 4 * forward(layer, x))
    status, results = run("layers", "--device", "cpu", "--contender", "stock", "row")
    assert (status, list(results), results["row"]) == (1, ["row", "stock", "bf16"], "wrong")
