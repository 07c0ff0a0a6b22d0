"""The training example, with a tiny model."""

import re

import pytest
import torch

import train

TINY = "--width 64 --layers 1 --context 32 --batch 4 --steps 20 --lr 0.005"


def test_each_recipe_learns_as_bfloat16_does(device, capsys):
    train.main([*TINY.split(), "--device", device])
    printed = capsys.readouterr().out
    assert "Converted 4 of 5 layers" in printed
    baseline, other_seed, *recipes = map(float, re.findall(r" loss ([\d.]+) ", printed))
    assert max(baseline, other_seed) < 4  # from ln 256, which is 5.5
    assert recipes == pytest.approx([baseline] * 3, rel=0.02)
    assert set(recipes) != {baseline}


def test_it_draws_the_losses(tmp_path):
    pytest.importorskip("matplotlib")
    file = tmp_path / "loss.svg"
    train.main([*TINY.split(), "--steps", "2", "--recipes", "row", "--plot", str(file)])
    assert "row, seed 0" in file.read_text()


def test_the_default_run_is_a_large_one():
    options = train.parse([])
    with torch.device("meta"):
        model = train.Model(options.width, options.layers, options.context)
    assert sum(parameter.numel() for parameter in model.parameters()) >= 20e6
    assert options.steps >= 1000


@pytest.mark.parametrize("option", ["--width=100", "--steps=0", "--plot=no/such/folder.svg"])
def test_a_bad_option_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        train.main([option])
    assert f"error: {option.partition('=')[0]}" in capsys.readouterr().err
