"""The experts suite, on a tiny block."""

import json
from functools import partial

import pytest
import torch

import mirgemm
from benchmarks import experts, timing
from benchmarks.__main__ import main
from benchmarks.operands import Operands, Weights


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)

    def run(arguments):
        status = main(f"experts --shape 32x64 --rounds 1 --out {tmp_path} {arguments}".split())
        results = json.loads((tmp_path / "results.json").read_text())["results"]
        return status, {(result["contender"], result["status"]) for result in results}

    return run


def test_the_recipes_are_timed_and_checked(run, device):
    expected = {(name, "ok") for name in ("row", "block", "row_products", "block_products", "bf16")}
    assert run(f"--device {device} --m 1 200") == (0, expected)


def test_compiled_blocks_come_on_request_and_a_wrong_result_fails(run, monkeypatch, fresh_compiler):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    forward = mirgemm.Fp8Experts.forward
    monkeypatch.setattr(mirgemm.Fp8Experts, "forward", lambda *call: 1.2 * forward(*call))
    expected = {("row_compiled", "wrong"), ("bf16", "ok")}
    assert run("--device cpu --m 20 --contender row_compiled") == (1, expected)


def test_the_routings_of_one_token_take_each_expert_once():
    case = experts._Case(Operands(1, Weights(8, 8, torch.device("cpu"), 1)))
    chosen = torch.cat([routing.top_k_index.flatten() for routing in case.routings])
    assert sorted(chosen.tolist()) == list(range(128))
