"""`enable_fp8_training`, with transformers, PEFT and accelerate."""

import copy

import pytest
import torch
import transformers

import mirgemm
from support.adapters import adapted, gradients, lora, loss_of
from support.checks import assert_near
from support.data import BF16
from support.language_models import gpt2, llama, logits, qwen3_moe, tied_llama, tokens
from support.layers import assert_same_state
from support.training import Products, enabled, saved_by

MODEL_BOUND = 0.2  # for a gradient that has passed through all layers


def flat_gradients(model):
    return torch.cat([grad.flatten() for grad in gradients(model).values()])


@pytest.mark.parametrize("build", [tied_llama, gpt2, qwen3_moe])
def test_a_model_trains_the_layers_that_quantize_model_takes(device, build, tmp_path):
    plain = build().to(device)
    report = mirgemm.enable_fp8_training(model := copy.deepcopy(plain))
    expected = mirgemm.quantize_model(copy.deepcopy(plain))
    assert (list(report.converted), report.left) == (list(expected.converted), expected.left)
    with Products() as products:
        assert_near(flat_gradients(model), flat_gradients(plain), MODEL_BOUND)
    stacks = sum(name.endswith("experts") for name in report.converted)
    assert products.count == 3 * (len(report.converted) + stacks)

    model.save_pretrained(tmp_path)
    assert_same_state(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())
    assert mirgemm.quantize_model(model) == expected


def test_a_head_can_be_included():
    assert "lm_head" in mirgemm.enable_fp8_training(llama()).left
    assert "lm_head" in mirgemm.enable_fp8_training(llama(), include="lm_head").converted


def test_a_llama_saves_less_than_in_bfloat16():
    def saved_bytes(model):
        ids = torch.zeros(4, 64, dtype=torch.int64)
        storages = {t.untyped_storage() for t in saved_by(lambda: model(ids, use_cache=False))}
        own = {parameter.untyped_storage() for parameter in model.parameters()}
        return sum(storage.nbytes() for storage in storages - own)

    plain = llama(intermediate_size=448).to(BF16)
    assert saved_bytes(enabled(plain)) < saved_bytes(plain)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_model_compiles_whole():
    model = enabled(llama(num_hidden_layers=1), "block")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(flat_gradients(compiled), flat_gradients(model), 1e-2)


def test_trainer_trains_and_resumes(tmp_path):
    def train(model, folder, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=3e-3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=True,
        )
        data = [{"input_ids": tokens()[0], "labels": tokens()[0]}] * 8
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return model

    plain = llama(num_hidden_layers=1)
    whole = train(enabled(plain), "whole")
    resumed = train(enabled(plain), "resumed", str(tmp_path / "whole/checkpoint-2"))
    assert_same_state(resumed.state_dict(), whole.state_dict())
    before = loss_of(plain).item()
    gain = before - loss_of(train(plain, "plain")).item()
    assert gain > 1
    assert before - loss_of(whole).item() == pytest.approx(gain, rel=0.05)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_adapters_train_over_it_in_either_order(device, is_frozen):
    base = llama().to(device)
    if is_frozen:
        mirgemm.quantize_model(base)
    before = adapted(enabled(base), lora())
    after = enabled(default := adapted(base, lora()))
    assert torch.equal(flat_gradients(before), flat_gradients(after))
    assert not torch.equal(flat_gradients(after), flat_gradients(default))
    assert_near(flat_gradients(after), flat_gradients(default), MODEL_BOUND)


def test_an_adapter_on_float_experts_gets_its_gradient():
    config = lora(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    plain = qwen3_moe(num_hidden_layers=1, num_experts_per_tok=4)
    model = adapted(enabled(plain), config)
    assert_near(flat_gradients(model), flat_gradients(adapted(plain, config)), MODEL_BOUND)


def test_accelerates_hooks_call_the_fp8_forward():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = llama(num_hidden_layers=1)
    expected = logits(enabled(model))
    add_hook_to_module(model.model.layers[0].mlp.up_proj, AlignDevicesHook("cpu"))
    mirgemm.enable_fp8_training(model)
    assert torch.equal(logits(model), expected)
    assert list(mirgemm.quantize_model(model).left) == ["lm_head"]
