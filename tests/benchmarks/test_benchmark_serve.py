"""The parts of the serve suite that need no vLLM. `tests/serving/` runs its engine."""

import math

import pytest
import torch
from safetensors import safe_open

import mirgemm
from benchmarks.serve import __main__ as command
from benchmarks.serve.cases import CASES, OURS, SCALES, THEIRS, Checkpoint, Model
from benchmarks.serve.report import Measured, rows_of
from benchmarks.serve.weights import draw, write_skeleton

TINY = Model(
    1, hidden=128, intermediate=256, kv_heads=1, vocabulary=64, experts=2, top_k=1, heads=2
)


@pytest.mark.parametrize("scales", SCALES)
def test_the_header_describes_what_every_engine_draws(scales, tmp_path):
    checkpoint = Checkpoint("tiny", TINY, scales)
    write_skeleton(checkpoint, folder := tmp_path / "model")
    drawn = dict(draw(checkpoint, "cpu"))
    with safe_open(folder / "model.safetensors", "pt") as file:
        stored = file.get_tensors()
    assert stored.keys() == drawn.keys()
    for name, again in draw(checkpoint, "cpu"):
        assert (stored[name].shape, stored[name].dtype) == (again.shape, again.dtype)
        assert torch.equal(drawn[name].float(), again.float())
    formats = mirgemm.read_weight_formats(folder).values()
    assert [format.scale_form for format in formats if format] == [scales] * 10


def measured(contender, seconds=1.0, log_probability=-5.0, room_bytes=100):
    times = {case.name: [seconds, seconds, 9.0] for case in CASES}
    checked = {case.name: [log_probability] * 4 for case in CASES}
    return Measured("tiny", contender, times, checked, room_bytes)


@pytest.mark.parametrize(
    ("ours", "verdicts"),
    [
        (measured(OURS, 0.9, -5.2, 99), ["met"] * 6),
        (measured(OURS, 0.97, room_bytes=98), [*["missed"] * 3, "met", "met", "missed"]),
        (measured(OURS, 0.5, -5.3), [*["wrong"] * 5, "met"]),
        (measured(OURS, 0.5, math.nan), [*["wrong"] * 5, "met"]),
        (Measured("tiny", OURS), ["incomplete"] * 6),
    ],
)
def test_verdicts(ours, verdicts):
    assert [row[-1] for row in rows_of([measured(THEIRS), ours])] == verdicts


@pytest.mark.parametrize("option", [["--layers", "0"], ["--rounds", "0"], ["--engine", "[]"]])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        command.main(option)
    assert "must be" in capsys.readouterr().err.splitlines()[-1]
