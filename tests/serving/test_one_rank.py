"""The engine predicts what `mirgemm.from_pretrained` does, for each kind of checkpoint."""

from contextlib import nullcontext

import pytest
import torch
from engine import assert_matches, assert_same_layers, engine, predictions, reference, same_inputs
from tiny import FAMILIES, MODELS, save_float, save_fp8, stack_experts

import mirgemm
from mirgemm._checkpoint.hub import Source, locate
from support.checkpoints import edited

short = pytest.mark.short
RECIPES = ("row", "block", "tensor", "weight_only")
_SHORT = {("dense", "autofp8-static"), ("mixture", "deepseek"), ("deepseek", "modelopt-block")}


def fp8_layers(llm):
    (model,) = llm.apply_model(lambda model: model)
    return {name for name, p in model.named_parameters() if p.itemsize == 1 and "weight" in name}


def check(folder, recipe=None, *, exactly=False, **options):
    """Returns the names of the engine's FP8 weights."""
    model = reference(folder, **options, **{"recipe": recipe} if recipe else {})
    with engine(folder, recipe and {"recipe": recipe, **options}) as llm:
        assert_matches(llm, model, exactly=exactly)
        assert_same_layers(llm, model)
        return fp8_layers(llm)


@pytest.mark.parametrize(
    ("model", "family"),
    [
        pytest.param(model, family, marks=[short] * ((model, family) in _SHORT))
        for model in MODELS
        for family in (*FAMILIES, "torchao")
    ],
)
def test_an_fp8_checkpoint_is_served_as_stored(model, family, tmp_path):
    is_weight_only = family in FAMILIES and not FAMILIES[family].keywords
    names = check(save_fp8(tmp_path, family, model), exactly=is_weight_only)
    assert len(names) == {"dense": 8, "mixture": 8, "deepseek": 12}[model]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_a_float_checkpoint_is_quantized_as_it_loads(model, recipe, tmp_path):
    names = check(save_float(tmp_path, model), recipe, exactly=recipe == "weight_only")
    assert not any(name.endswith(("gate.weight", "lm_head.weight")) for name in names)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_what_mirgemm_saves_is_served(model, recipe, tmp_path):
    """Blocks of 128 do not divide these sizes, so such a file repeats each of their scales."""
    head = [] if recipe == "block" else ["lm_head"]  # that format would store it as floats
    model = mirgemm.from_pretrained(save_float(tmp_path, model), recipe=recipe, include=head)
    mirgemm.save_checkpoint(model, tmp_path)
    assert check(tmp_path, exactly=recipe == "weight_only")


@short
def test_skip_and_include_choose_the_layers(tmp_path):
    options = {"skip": ["*.0.self_attn.[qkv]_proj", "*.o_proj"], "include": ["lm_head"]}
    names = check(save_float(tmp_path, "mixture"), "weight_only", exactly=True, **options)
    experts = [f"model.layers.{index}.mlp.experts.routed_experts" for index in range(2)]
    assert names == {
        "lm_head.weight",
        "model.layers.1.self_attn.qkv_proj.weight",
        *(f"{layer}.{stack}_weight" for layer in experts for stack in ("w13", "w2")),
    }


def test_ignored_layers_stay_float_and_an_fp8_head_does_not(tmp_path):
    def chosen(name):
        return name == "lm_head.weight" or ".1.mlp." in name

    save_fp8(tmp_path, "modelopt-block", chosen=chosen, mlp_bias=True, attention_bias=True)
    layers = ("lm_head", "model.layers.1.mlp.gate_up_proj", "model.layers.1.mlp.down_proj")
    assert check(tmp_path, exactly=True) == {f"{layer}.weight" for layer in layers}


@pytest.mark.parametrize("family", ["deepseek", "compressed-channel"])
def test_experts_may_be_stored_as_stacks(family, tmp_path):
    save_fp8(tmp_path, family, "mixture", moe_intermediate_size=256)
    stack_experts(tmp_path)
    assert len(check(tmp_path)) == 8


def test_tensors_for_other_engines_are_passed_over(tmp_path):
    with edited(save_fp8(tmp_path, "compressed-group") / "model.safetensors") as tensors:
        for layer in "self_attn.k_proj", "mlp.down_proj":
            tensors[f"model.layers.0.{layer}.weight_zero_point"] = torch.zeros(1)
        tensors["model.layers.0.mlp.up_proj.output_scale"] = torch.ones(1)
    assert len(check(tmp_path, exactly=True)) == 8


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's FP8 cache needs AVX-512"
)
@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("compressed-channel", "{}_scale", {}),
        ("modelopt-channel", "{0}_proj.{0}_scale", {"kv_cache_dtype": "fp8"}),
        ("autofp8-static", "{}_proj.output_scale", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_the_cache_has_the_stored_scales(family, name, options, tmp_path):
    scales = {"k": 2**-6, "v": 2**-7}
    with edited(save_fp8(tmp_path, family) / "model.safetensors") as tensors:
        for index in range(2):
            for part, scale in scales.items():
                tensors[f"model.layers.{index}.self_attn.{name.format(part)}"] = torch.tensor(scale)
    with edited(tmp_path / "config.json") as config:
        if not options:
            config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8}
    with engine(tmp_path, **options) as llm:
        assert_matches(llm, reference(tmp_path))
        (model,) = llm.apply_model(lambda model: model)
        for attention in (layer.self_attn.attn for layer in model.model.layers):
            assert attention.kv_cache_dtype == "fp8"
            assert {"k": attention._k_scale_float, "v": attention._v_scale_float} == scales


@pytest.mark.parametrize("model", MODELS)
def test_compiled(model, tmp_path):
    save_fp8(tmp_path, "modelopt-block", model)
    with engine(tmp_path, enforce_eager=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.mode > 0
        assert_matches(llm, reference(tmp_path), exactly=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_activations_leave_the_scales_as_they_are(dtype, tmp_path):
    stored = reference(save_fp8(tmp_path, "deepseek", "mixture"))
    with engine(tmp_path, dtype=dtype) as llm:
        assert_matches(llm, stored)
        (model,) = llm.apply_model(lambda model: model)
        expected = stored.state_dict()["model.layers.0.self_attn.o_proj.weight_scale"]
        assert torch.equal(model.model.layers[0].self_attn.o_proj.w_scale, expected)


def test_dummy_weights_have_the_recipes_blocks(tmp_path):
    (save_float(tmp_path, "mixture") / "model.safetensors").unlink()
    with engine(tmp_path, "block", load_format="dummy") as llm:
        _, positions = predictions(llm)
        assert all(entry.logprob < 0 for position in positions for entry in position.values())
        (model,) = llm.apply_model(lambda model: model)
        assert model.model.layers[0].mlp.experts.routed_experts.w13_w_scale.shape == (4, 3, 2)


@pytest.mark.parametrize("recipe", ["row", "block", "weight_only"])
def test_smollm2(recipe):
    folder = locate(Source("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with engine(folder, recipe, skip_tokenizer_init=True) as llm:
        prompt = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158, 314]
        model = reference(folder, recipe=recipe)
        with nullcontext() if recipe == "weight_only" else same_inputs(llm, model):
            assert_matches(llm, model, exactly=True, prompt=prompt)
