"""The suites of training steps, at a tiny size."""

import json
from functools import partial

import pytest
import torch

from benchmarks import timing
from benchmarks.__main__ import main
from mirgemm._training import functions

OURS = {
    "training": ["tensor", "row", "block"],
    "training_experts": ["row", "block"],
    "adapters": ["row", "block", "row_fp8_grad", "block_fp8_grad"],
}


@pytest.fixture
def run(tmp_path, monkeypatch, fresh_compiler):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)
    # Inductor would take minutes. PyTorch 2.11's "eager" back end keeps an autograd function's
    # graph alive, which ties later steps to its stream, so that they cannot be captured.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def run(suite, device, *arguments):
        tiny = ["--shape", "64x128", "--rounds", "1", "--rotate-mb", "1", "--m", "40", "--no-peers"]
        status = main([suite, *tiny, *arguments, "--device", device, "--out", str(tmp_path)])
        results = json.loads((tmp_path / "results.json").read_text())["results"]
        return status, {result["contender"]: result["status"] for result in results}

    return run


@pytest.mark.parametrize("suite", OURS)
def test_the_recipes_are_timed_and_checked(run, suite, device):
    if suite == "training_experts":
        pytest.importorskip("transformers")
    assert run(suite, device) == (0, dict.fromkeys([*OURS[suite], "bf16"], "ok"))


def test_a_wrong_gradient_of_a_weight_fails(run, monkeypatch):
    right = functions.weight_gradient
    monkeypatch.setattr(functions, "weight_gradient", lambda *operands: 2 * right(*operands))
    assert run("training", "cpu", "--contender", "row") == (1, {"row": "wrong", "bf16": "ok"})
