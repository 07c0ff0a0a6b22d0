"""The LoRA example, on a small model in a folder."""

import re

import pytest

from support.language_models import llama, save_with_tokenizer

pytest.importorskip("peft")
import lora


def test_the_merged_checkpoint_keeps_what_was_learned(device, tmp_path, capsys):
    save_with_tokenizer(llama(num_hidden_layers=1), tmp_path / "model")
    folders = ["--model", str(tmp_path / "model"), "--out", str(tmp_path / "out")]
    lora.main([*folders, "--device", device, "--steps", "6"])
    losses = re.findall(r" loss ([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    converted, adapted, merged, reloaded = map(float, losses)
    assert adapted < converted - 0.02
    assert merged == pytest.approx(adapted, abs=(converted - adapted) / 5)
    assert reloaded == merged
    assert (tmp_path / "out" / "adapter" / "adapter_model.safetensors").exists()


def test_the_example_writes_over_no_folder_that_it_is_given(tmp_path, capsys):
    with pytest.raises(SystemExit):
        lora.main(["--out", str(tmp_path)])
    assert f"--out: {tmp_path} exists" in capsys.readouterr().err
