"""The demo, on a small saved layer and without a network."""

import sys
from pathlib import Path

import pytest
import torch

import demo
import real_layer


@pytest.fixture
def layer() -> real_layer.Layer:
    weight, activations = torch.randn(192, 320).bfloat16(), torch.randn(24, 320).bfloat16()
    return real_layer.Layer("a small layer", weight, activations)


def test_runs_every_recipe_from_a_file(
    layer: real_layer.Layer, device: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    first, second = tmp_path / "first.safetensors", tmp_path / "new/second.safetensors"
    layer.save(first)
    demo.main(["--load", str(first), "--save", str(second), "--device", device])

    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "a small layer"
    families = ("cpu_",) if device == "cpu" else ("sm90_", "portable_")
    assert sum(line.rpartition(" ")[2].startswith(families) for line in lines) == 5
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_compiled_result_fails_the_demo(
    layer: real_layer.Layer, factor: float, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(real_layer, "fetch", lambda: layer)
    monkeypatch.setattr(demo, "microseconds", lambda call: 0)
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *tensors: f(*tensors) * factor)
    with pytest.raises(SystemExit, match=r"beyond the error bound: FP8 x.*weight-only"):
        demo.main(["--device", "cpu"])


def test_without_the_model_it_generates_data_and_says_so(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "generated data" in real_layer.fetch().source
    assert f"Could not load {real_layer.MODEL}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["missing.safetensors", "notes.txt"])
def test_a_bad_file_is_named(name: str, tmp_path: Path) -> None:
    (tmp_path / "notes.txt").write_text("not a layer")
    with pytest.raises(SystemExit, match=f"{name} is not a file that --save wrote"):
        demo.main(["--load", str(tmp_path / name)])
