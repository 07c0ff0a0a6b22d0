"""Models that hold PEFT's layers, and folders that hold its files."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import mirgemm
from mirgemm._checkpoint.convert import convert
from mirgemm._checkpoint.hub import Source
from support.adapters import adapted, lora
from support.checkpoints import assert_same_state, file_bytes, quantized
from support.language_models import llama, logits


def converted():
    return quantized("weight_only", llama(num_hidden_layers=1))


def added():
    (model := converted()).add_adapter(lora(init_lora_weights=False))
    return model


def wrapped():
    return adapted(converted(), lora())


@pytest.mark.parametrize("build", [added, wrapped, lambda: wrapped().get_base_model()])
def test_a_model_with_its_adapters_is_restored_or_refused(build, tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    mirgemm.save_checkpoint(model := build(), tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="only load_checkpoint restores it"):
        mirgemm.from_pretrained(tmp_path)
    mirgemm.load_checkpoint(other := build(), tmp_path)
    assert_same_state(other, model)


def test_a_merged_model_is_not_saved_beside_its_adapter(tmp_path):
    (model := wrapped()).save_pretrained(tmp_path)
    before = file_bytes(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.merge_and_unload().save_pretrained(tmp_path)
    assert file_bytes(tmp_path) == before


def test_the_adapter_beside_a_model_is_applied(tmp_path):
    (floats := llama(num_hidden_layers=1)).save_pretrained(source := tmp_path / "float")
    mirgemm.quantize_model(floats)
    (model := adapted(floats, lora()).eval()).save_pretrained(source)
    convert(Source(source), tmp_path / "fp8", "row")
    for folder, recipe in (source, "row"), (tmp_path / "fp8", None):
        assert torch.equal(logits(mirgemm.from_pretrained(folder, recipe=recipe)), logits(model))
    with pytest.raises(RuntimeError, match="cannot be applied to offloaded layers"):
        mirgemm.from_pretrained(source, recipe="row", device_map={"": "disk"})


def test_an_adapter_that_is_alone_or_pickled_is_named(tmp_path):
    wrapped().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="load its base model"):
        mirgemm.from_pretrained(tmp_path, recipe="row")
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(RuntimeError, match=r"has no adapter_model\.safetensors"):
        mirgemm.from_pretrained(tmp_path, recipe="row")
