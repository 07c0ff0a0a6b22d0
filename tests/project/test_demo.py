"""The demo and the perplexity script, on a small model in a folder."""

import re

import pytest

import demo
import mirgemm
from benchmarks import perplexity
from support.language_models import gpt2, llama, save_with_tokenizer


@pytest.fixture
def folder(tmp_path):
    save_with_tokenizer(llama(eos_token_id=None, initializer_range=0.05), tmp_path / "model")
    return str(tmp_path / "model")


def test_the_demo_compares_the_two_models(folder, device, capsys):
    demo.main(["--model", folder, "--device", device, "--recipe", "block", "--tokens", "8"])
    output = capsys.readouterr().out
    assert "Converted 14 of 15 layers" in output
    sizes = re.findall(r"^\w+ +([\d,]+) +[\d.]+$", output, re.MULTILINE)
    before, after = (int(size.replace(",", "")) for size in sizes)
    assert after < 0.6 * before
    divergence = re.search(r"at \d of 8 places .* divergence of ([\d.]+)", output)[1]
    assert 0 < float(divergence) < 0.05


def test_the_demo_runs_from_the_copy_that_it_saved(tmp_path, capsys):
    save_with_tokenizer(gpt2(), first := tmp_path / "first")
    options = ["--device", "cpu", "--tokens", "2"]
    demo.main(["--model", str(first), "--save", str(tmp_path / "second"), *options])
    demo.main(["--model", str(tmp_path / "second"), *options])
    verdicts = re.findall("Agreement.*", capsys.readouterr().out)
    assert verdicts == [verdicts[0]] * 2


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path):
    with pytest.raises(SystemExit, match=f"Could not load {tmp_path}"):
        demo.main(["--model", str(tmp_path)])


def test_each_recipe_has_the_perplexity_of_its_simulation(folder, device, capsys):
    assert perplexity.main(["--model", folder, "--device", device, "--tokens", "1024"]) == 0
    assert len(re.findall(r"%$", capsys.readouterr().out, re.MULTILINE)) == 4


def test_a_wrong_product_fails_the_perplexity_check(folder, monkeypatch):
    forward = mirgemm.Fp8Linear.forward
    monkeypatch.setattr(mirgemm.Fp8Linear, "forward", lambda self, x: forward(self, x) * 1.2)
    assert perplexity.main(["--model", folder, "--device", "cpu", "--tokens", "64"]) == 1
