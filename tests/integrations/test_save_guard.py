"""transformers' save_pretrained never writes FP8 weights that it would load without scales."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import mirgemm
from support.language_models import llama, qwen3_moe

REFUSAL = r"use mirgemm\.save_checkpoint"


def quantized():
    model = llama(num_hidden_layers=1)
    mirgemm.quantize_model(model)
    return model


def linear_by_hand():
    model = llama(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = mirgemm.Fp8Linear.from_linear(mlp.up_proj)
    return model


def experts_by_hand():
    model = qwen3_moe(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.experts = mirgemm.Fp8Experts.from_experts(mlp.experts)
    return model


@pytest.mark.parametrize("build", [quantized, linear_by_hand, experts_by_hand])
def test_no_weights_are_written(build, tmp_path):
    original = build()
    pickled = pickle.dumps(original)
    assert b"mirgemm.nn" not in pickled
    for model in original, copy.deepcopy(original), pickle.loads(pickled):
        for options in {}, {"state_dict": model.state_dict()}:
            with pytest.raises(RuntimeError, match=REFUSAL):
                model.save_pretrained(tmp_path, **options)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_loaded_model_is_refused(tmp_path):
    mirgemm.save_checkpoint(quantized(), tmp_path / "fp8")
    mirgemm.load_checkpoint(loaded := llama(num_hidden_layers=1), tmp_path / "fp8")
    for model in loaded, mirgemm.from_pretrained(tmp_path / "fp8"):
        with pytest.raises(RuntimeError, match=REFUSAL):
            model.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()


def test_a_converted_model_touches_no_file(tmp_path):
    model = quantized()
    for each in model, model.model, copy.deepcopy(model):
        with pytest.raises(RuntimeError, match=REFUSAL):
            each.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=REFUSAL):
        quantized().save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_converted_model_is_freed_without_a_collection():
    model = quantized()
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_copy_that_is_float_again_is_saved(tmp_path):
    original = llama(num_hidden_layers=1)
    head = original.lm_head
    mirgemm.quantize_model(original, skip="model.*")
    model = copy.deepcopy(original)
    model.lm_head = head
    model.save_pretrained(tmp_path)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["lm_head.weight"], head.weight)


@pytest.mark.parametrize("build", [quantized, linear_by_hand])
def test_adapters_alone_are_saved(build, tmp_path):
    model = build()
    # What add_adapter leaves on a model, without needing peft.
    vars(model).update(
        _hf_peft_config_loaded=True,
        peft_config={"default": mock.Mock()},
        active_adapters=lambda: ["default"],
        get_adapter_state_dict=lambda state_dict: {"lora_A.weight": torch.ones(2)},
    )
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert list(saved) == ["base_model.model.lora_A.weight"]
