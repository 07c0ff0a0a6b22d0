"""The demo and the perplexity script, on a small model in a folder."""

import re

import pytest
from transformers import AutoTokenizer, LlamaForCausalLM

import demo
import mirgemm
from benchmarks import perplexity
from support.checkpoints import dequantized
from support.language_models import gpt2, llama, save_with_tokenizer


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


@pytest.mark.parametrize("recipe", ["weight_only", "block"])
def test_transformers_generates_from_the_demos_checkpoint(recipe, folder, capsys):
    if recipe != "block":
        pytest.importorskip("compressed_tensors")
    demo.main(["--model", folder, "--device", "cpu", "--recipe", recipe, "--tokens", "4"])
    theirs = capsys.readouterr().out.partition("\ntransformers alone: ")[2]
    tokenizer, prompt = AutoTokenizer.from_pretrained(demo.OUT), demo.PROMPT
    twin = dequantized(mirgemm.from_pretrained(demo.OUT), LlamaForCausalLM.from_pretrained(folder))
    tokens = demo.run("", twin, demo.encode(tokenizer, prompt), 4).tokens
    assert theirs == tokenizer.decode(tokens[0, len(prompt) :]) + "\n"


def test_the_demo_writes_over_no_folder_that_it_is_given(folder, capsys):
    with pytest.raises(SystemExit):
        demo.main(["--model", folder, "--out", folder])
    assert f"--out: {folder} exists" in capsys.readouterr().err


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
