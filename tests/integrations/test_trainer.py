"""transformers' `Trainer`, on converted models."""

import pytest
import torch
import transformers

import mirgemm
from support.language_models import llama, logits, tokens

DATA = [{"input_ids": tokens()[0].roll(i), "labels": tokens()[0].roll(i)} for i in range(4)]


def by_quantize_model(folder):
    mirgemm.quantize_model(model := transformers.AutoModelForCausalLM.from_pretrained(folder))
    return model


def by_from_pretrained(folder):
    return mirgemm.from_pretrained(folder, recipe="block")


def by_config(folder):
    config = mirgemm.MirgemmConfig()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.fixture(params=[by_quantize_model, by_from_pretrained, by_config])
def convert(request, tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "float")
    return lambda: request.param(tmp_path / "float")


def trainer(model, folder):
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, learning_rate=0.01, **options)
    return transformers.Trainer(model, arguments, train_dataset=DATA)


def test_a_model_without_adapters_is_refused(convert, tmp_path):
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trainer(convert(), tmp_path).train()


def test_a_resumed_run_ends_where_a_whole_one_does(convert, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    whole, resumed = (peft.get_peft_model(convert(), config) for _ in range(2))
    trainer(whole, tmp_path / "whole").train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole/checkpoint-2"))
    expected, actual = map(peft.get_peft_model_state_dict, (whole, resumed))
    assert all(tensor.any() for tensor in expected.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_adapters_folder_loads_over_fp8_layers(tmp_path):
    peft = pytest.importorskip("peft")
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "float")
    model = by_config(tmp_path / "float")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    (run := trainer(model, tmp_path / "run")).train()
    run.save_model(tmp_path / "adapter")
    assert torch.equal(logits(by_config(tmp_path / "adapter")), logits(model.eval()))
