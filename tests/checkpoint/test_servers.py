"""Names, targets and ignore lists, as vLLM and SGLang match them with their own layers."""

import json
import re

import pytest
from safetensors.torch import load_file
from torch import nn

import mirgemm
from mirgemm._checkpoint.convert import convert
from mirgemm._checkpoint.hub import Source
from support import language_models
from support.architectures import build
from support.data import E4M3


@pytest.fixture(params=["save_checkpoint", "convert"])
def write(request, tmp_path):
    """Returns the quantization config and the stored tensors."""

    def run(model, recipe, skip=(), include=()):
        model.save_pretrained(tmp_path / "float")
        if request.param == "convert":
            convert(Source(tmp_path / "float"), tmp_path / "fp8", recipe, skip, include)
        else:
            mirgemm.quantize_model(model, recipe, skip=skip, include=include)
            mirgemm.save_checkpoint(model, tmp_path / "fp8")
        config = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
        return config, load_file(tmp_path / "fp8/model.safetensors")

    return run


def matches(name, patterns, *, by_part=False):
    """vLLM compares whole names. SGLang's compressed-tensors looks for a part of the name."""
    expressions = [each.removeprefix("re:") for each in patterns if each.startswith("re:")]
    is_named = any(each in name for each in patterns) if by_part else name in patterns
    return is_named or any(re.match(expression, name) for expression in expressions)


def ignored(config):
    return config.get("ignore") or config["modules_to_not_convert"]


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("skip", [[], ["*.experts"]], ids=["all", "no-experts"])
@pytest.mark.parametrize("name", ["Mixtral", "Qwen2Moe", "Qwen3Moe", "DeepseekV3"])
def test_names_are_the_published_ones_and_all_floats_are_listed(
    name, skip, recipe, write, tmp_path
):
    config, tensors = write(build(f"{name}ForCausalLM"), recipe, skip)
    published = load_file(tmp_path / "float/model.safetensors")
    assert {name for name in tensors if "_scale" not in name} == published.keys()
    for key, tensor in published.items():
        if tensor.dim() == 2:
            layer, is_float = key.removesuffix(".weight"), tensors[key].dtype != E4M3
            assert matches(layer, ignored(config)) == is_float, layer
            if recipe == "row":
                assert matches(layer, ignored(config), by_part=True) == is_float, layer


def test_a_renamed_model_has_its_published_names(write, tmp_path):
    config, tensors = write(language_models.llava(), "row", ["*.q_proj"])
    published = load_file(tmp_path / "float/model.safetensors")
    assert {name for name in tensors if "_scale" not in name} == published.keys()
    assert "language_model.model.layers.1.self_attn.q_proj" in ignored(config)


def test_a_float_layer_does_not_hide_one_whose_name_contains_its_own(tmp_path):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("mix", "mix_proj")})
    mirgemm.quantize_model(model, skip="mix")
    mirgemm.save_checkpoint(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [matches(name, ignored(config), by_part=True) for name in model] == [True, False]


@pytest.mark.parametrize("name", ["GraniteMoe", "GptOss", "Llama4"])
def test_experts_that_are_stored_as_float_stacks_are_listed_by_their_matrices(name, write):
    config, tensors = write(model := build(f"{name}ForCausalLM"), "row")
    assert all(tensor.dim() < 3 for tensor in tensors.values() if tensor.dtype == E4M3)
    experts = next(name for name, _ in model.named_modules() if name.endswith(".experts"))
    for matrix in "0.gate_proj", "0.up_proj", "1.down_proj":
        assert matches(f"{experts}.{matrix}", ignored(config))


def test_an_fp8_head_is_a_target_by_name(write):
    config, tensors = write(language_models.llama(), "row", include=["lm_head"])
    (group,) = config["config_groups"].values()
    assert tensors["lm_head.weight"].dtype == E4M3
    assert matches("lm_head", group["targets"])
    assert matches("language_model.lm_head", group["targets"])
    assert not matches("lm_head", ignored(config), by_part=True)


@pytest.mark.parametrize(
    ("recipe", "layer"), [("block", "lm_head"), ("row", "model.layers.0.mlp.shared_expert_gate")]
)
def test_a_layer_that_servers_never_scale_is_stored_as_floats(recipe, layer, write):
    config, tensors = write(build("Qwen2MoeForCausalLM"), recipe, include=[layer])
    assert tensors[f"{layer}.weight"].dtype != E4M3
    assert matches(layer, ignored(config))


@pytest.mark.parametrize(("width", "side"), [(256, 128), (64, 128), (576, 64), (200, None)])
def test_a_config_names_a_block_only_if_every_scale_has_it(width, side, write):
    config, tensors = write(language_models.llama(intermediate_size=width), "block")
    assert config["weight_block_size"] == (side and [side, side])
    assert (config["activation_scheme"] == "dynamic") == bool(side)  # or servers refuse it
    for name, scale in tensors.items():
        if name.endswith("_scale_inv") and side:
            shape = tensors[name.removesuffix("_scale_inv")].shape
            assert list(scale.shape) == [-(-size // side) for size in shape]
