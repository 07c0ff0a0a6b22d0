"""PEFT's adapters over FP8 layers."""

import copy

import pytest
import torch
import transformers
from torch import nn

from mirgemm import Fp8Experts, Fp8Linear, quantize_model
from support import language_models
from support.adapters import adapted, gradients, lora, loss_of, peft, randomized
from support.checks import assert_same_bits
from support.data import BF16
from support.language_models import distance, logits
from support.layers import assert_same_state, share_kept, snapshot

ROUNDING = 0.04  # about 0.026 to nearest, and at most √2 times that stochastically
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "rslora": lambda: lora(use_rslora=True),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "lokr": lambda: peft.LoKrConfig(**TARGETS),
    "vera": lambda: peft.VeraConfig(r=8, **TARGETS),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
}


def llama():
    return language_models.llama(num_hidden_layers=1)


def converted(model, recipe="row", **options):
    quantize_model(model, recipe, **options)
    return model


def float_twin(model):
    twin = llama().to(model.device)
    twin.load_state_dict({name: p.clone() for name, p in model.named_parameters()})
    return twin


def fp8_layers(model):
    return [each for each in model.modules() if isinstance(each, Fp8Linear | Fp8Experts)]


@pytest.mark.parametrize("method", CONFIGS)
def test_an_adapter_trains_saves_and_loads(method, device, tmp_path):
    base = converted(llama().to(device, BF16))
    model = peft.get_peft_model(copy.deepcopy(base), CONFIGS[method]())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-2)
    first = loss_of(model).item()
    for _ in range(5):
        gradients(model)
        optimizer.step()
    assert loss_of(model) < first - 0.02
    for layer, before in zip(fp8_layers(model), fp8_layers(base), strict=True):
        assert_same_state(layer.state_dict(), before.state_dict())

    model.save_pretrained(tmp_path)
    assert_same_bits(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", CONFIGS)
def test_merging_and_unmerging_each_cost_one_rounding(method, safe_merge, device):
    base = converted(llama().to(device), "weight_only")
    twin = float_twin(base)
    before = twin.model.layers[0].mlp.down_proj.weight.detach().clone()
    model, twin = adapted(base, CONFIGS[method]()), adapted(twin, CONFIGS[method]())
    ours, exact = (m.get_base_model().model.layers[0].mlp.down_proj for m in (model, twin))
    for each in model, twin:
        each.merge_adapter(safe_merge=safe_merge)
    assert share_kept(ours.weight - before, exact.weight - before) == pytest.approx(1, abs=0.05)
    assert distance(ours.weight, exact.weight) < ROUNDING
    model.unmerge_adapter()
    assert share_kept(ours.weight - before, exact.weight - before) == pytest.approx(0, abs=0.05)
    assert distance(ours.weight, before) < 2 * ROUNDING
    assert len(fp8_layers(model.merge_and_unload())) == 7


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_gradients_are_those_over_the_same_weights_as_floats(method, device):
    twin = float_twin(model := converted(llama().to(device), "weight_only"))
    model, twin = adapted(model, CONFIGS[method]()), adapted(twin, CONFIGS[method]())
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(use_reentrant, device):
    model = adapted(converted(llama().to(device)), lora()).train()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    torch.testing.assert_close(gradients(model), expected)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {}),
        (llama, {"use_dora": True}),
        (llama, {"target_modules": ["lm_head", "gate_proj"]}),
        (llama, {"modules_to_save": ["lm_head"]}),
        (language_models.gpt2, {}),
        (language_models.gpt2, {"use_dora": True}),
        (language_models.qwen3_moe, {}),
    ],
)
@pytest.mark.usefixtures("unfused")
def test_converting_and_adapting_commute(build, options):
    base = build()
    first = converted(copy.deepcopy(base), "weight_only")
    count, first = len(fp8_layers(first)), adapted(first, lora(**options))
    second = converted(adapted(base, lora(**options)), "weight_only")
    assert len(fp8_layers(second)) == count
    peft.set_peft_model_state_dict(second, peft.get_peft_model_state_dict(first))
    assert_same_bits(logits(second), logits(first))
    assert_same_bits(logits(second.merge_and_unload()), logits(first.merge_and_unload()))


@pytest.mark.filterwarnings("error:mirgemm")
def test_globs_name_layers_as_they_were_before_their_adapters():
    model = adapted(llama(), lora(target_modules=["lm_head", "up_proj", "down_proj"]))
    report = quantize_model(model, skip="model.layers.0.mlp.up_proj", include="*")
    assert len(report.converted) == 7
    assert sorted(set(report.left.values())) == [
        "it is part of an adapter",
        "it matches 'model.layers.0.mlp.up_proj' in skip",
    ]


def test_preparing_for_kbit_training_changes_no_code():
    model = converted(llama().to(BF16))
    before = [snapshot(layer) for layer in fp8_layers(model)]
    assert peft.prepare_model_for_kbit_training(model).dtype == torch.float32
    for layer, state in zip(fp8_layers(model), before, strict=True):
        assert_same_state(layer.state_dict(), state)


def test_all_linear_finds_the_same_layers():
    base = llama()
    expected = adapted(copy.deepcopy(base), lora()).targeted_module_names
    assert adapted(converted(base), lora()).targeted_module_names == expected
    assert len(expected) == 7


def test_transformers_adds_and_loads_an_adapter(tmp_path):
    base = converted(llama())
    model = copy.deepcopy(base)
    model.add_adapter(lora())
    randomized(model).save_pretrained(tmp_path)
    assert distance(logits(model), logits(base)) > 0.1
    base.load_adapter(str(tmp_path))
    assert_same_bits(logits(base), logits(model))


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_initialization_that_moves_values_out_of_the_weight(init):
    base = converted(llama(), "weight_only")
    expected = logits(base)
    assert (
        0
        < distance(logits(peft.get_peft_model(base, lora(init_lora_weights=init))), expected)
        < 0.06
    )


def test_stacked_experts_take_adapters(device):
    base = converted(language_models.qwen3_moe(num_hidden_layers=1).to(device), "weight_only")
    plain = logits(base)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = peft.get_peft_model(base, lora(target_modules=[], target_parameters=stacks))
    assert distance(logits(model), plain) < 1e-3
    assert all(grad.any() for grad in gradients(randomized(model)).values())
    expected = logits(model)
    assert distance(logits(model.merge_and_unload()), expected) < distance(plain, expected) / 4


def test_a_classifier_is_trained_whole_beside_the_adapters():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    base = converted(transformers.RobertaForSequenceClassification(config))
    model = peft.get_peft_model(base, lora(task_type="SEQ_CLS", target_modules=["query"]))
    model(language_models.tokens(), labels=torch.tensor([1])).loss.backward()
    assert model.classifier.modules_to_save["default"].dense.weight.grad.any()


def test_an_fp8_layer_cannot_be_trained_whole():
    config = lora(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.raises(RuntimeError, match=r"mirgemm: .*grad"):
        gradients(peft.get_peft_model(converted(llama()), config))


@pytest.mark.usefixtures("fresh_compiler")
def test_an_adapted_model_compiles(device):
    model = adapted(converted(llama().to(device), "weight_only"), lora(use_dora=True))
    expected = gradients(model)
    model.get_base_model().model.layers[0].mlp.compile(backend="aot_eager")
    torch.testing.assert_close(gradients(model), expected)


def test_a_prompt_encoder_stays_float():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = converted(peft.get_peft_model(llama(), config))
    assert (len(fp8_layers(model)), fp8_layers(model.prompt_encoder)) == (7, [])


@pytest.mark.parametrize("size", [100, 136])
def test_an_fp8_head_is_resized_into_a_float_one(size):
    model = converted(llama(), include="lm_head")
    values = model.lm_head.weight.clone()
    model.resize_token_embeddings(size)
    assert type(model.lm_head) is nn.Linear
    assert_same_bits(model.lm_head.weight.detach()[:128], values[:size])
    assert model(torch.tensor([[size - 1]])).logits.shape == (1, 1, size)
    assert list(quantize_model(model, include="lm_head").converted) == ["lm_head"]
