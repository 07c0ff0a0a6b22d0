"""What cannot be served stops the engine as it starts, and without the flag nothing changes."""

import sys

import pytest
import torch
from engine import assert_matches, engine
from tiny import save_float, save_fp8, stack_experts
from transformers import AutoModelForCausalLM
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.quantization import QuantizationConfig

from mirgemm._vllm import register
from mirgemm._vllm.config import Config
from support.checkpoints import edited
from support.language_models import gpt_oss, save_with_tokenizer

LAYER = "model.layers.0"


def refused(folder, match, recipe=None, **options):
    with pytest.raises((RuntimeError, ValueError), match=match), engine(folder, recipe, **options):
        pass


@pytest.mark.short
def test_without_the_flag_nothing_is_quantized(tmp_path):
    assert Config.override_quantization_method({"quant_method": "fp8"}, None) is None
    with engine(save_float(tmp_path), quantization=None) as llm:
        assert_matches(llm, AutoModelForCausalLM.from_pretrained(tmp_path), exactly=True)


@pytest.mark.parametrize(
    ("model", "chosen", "match"),
    [
        ("dense", "q_proj", "merges .*q_proj.weight and .*_proj.weight .* not quantized alike"),
        ("mixture", "experts.1.", "merges .*experts.*not quantized alike"),
        ("mixture", "embed_tokens", "embed_tokens.weight is FP8, but vLLM takes only floats"),
        ("deepseek", "mlp.gate.", "gate.weight is FP8, but vLLM takes only floats"),
    ],
)
def test_fp8_weights_that_vllm_has_no_place_for(model, chosen, match, tmp_path):
    refused(save_fp8(tmp_path, "deepseek", model, lambda name: chosen in name), match)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"weight": None, "weight_scale_inv": None}, "qkv_proj .* not all of its weight was"),
        ({"weight_scale_inv": None}, "k_proj.weight is FP8, but its scale .* is missing"),
        ({"weight_scale_inv": torch.ones(2, 1)}, r"qkv_proj .* must have shape \[1, 2\]"),
        ({"weight_scale_inv": torch.full((1, 2), torch.nan)}, "qkv_proj .* must hold finite"),
    ],
)
def test_a_damaged_checkpoint(change, match, tmp_path):
    with edited(save_fp8(tmp_path, "deepseek") / "model.safetensors") as tensors:
        for name, tensor in change.items():
            del tensors[f"{LAYER}.self_attn.k_proj.{name}"]
            if tensor is not None:
                tensors[f"{LAYER}.self_attn.k_proj.{name}"] = tensor
    refused(tmp_path, match)


def test_a_float_weight_that_is_not_finite(tmp_path):
    with edited(save_float(tmp_path) / "model.safetensors") as tensors:
        tensors[f"{LAYER}.mlp.up_proj.weight"][3, 5] = torch.inf
    refused(tmp_path, "gate_up_proj .* NaN or infinite")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"quant_method": "gptq"}, "quant_method must be"),
        ({"kv_cache_scheme": {"strategy": "attn_head"}}, "kv_cache_scheme must be FP8"),
    ],
)
def test_other_formats(change, match, tmp_path):
    with edited(save_fp8(tmp_path, "compressed-channel") / "config.json") as config:
        config["quantization_config"] |= change
    refused(tmp_path, match)


@pytest.mark.parametrize(
    ("recipe", "options", "match"),
    [
        pytest.param("row", {}, "is FP8 already", marks=pytest.mark.short),
        ("rows", {}, "recipe must be"),
        ({"recipes": "row"}, {}, "any of recipe, skip, include"),
        (None, {"load_format": "dummy"}, "name a recipe"),
        (None, {"load_format": "sharded_state"}, "--load-format must be"),
        (None, {"enable_lora": True, "dtype": "float16"}, "--lora-target-modules"),
    ],
)
def test_options_that_do_not_apply(recipe, options, match, tmp_path):
    refused(save_fp8(tmp_path, "deepseek", "mixture"), match, recipe, **options)


def test_experts_of_another_kind(tmp_path):
    save_with_tokenizer(gpt_oss(), tmp_path)
    refused(tmp_path, r"experts cannot be served in FP8, .* add '\*.experts' to skip")


def test_a_stored_block_that_lies_in_gate_and_up(tmp_path):
    stack_experts(save_fp8(tmp_path, "deepseek", "mixture", moe_intermediate_size=200))
    refused(tmp_path, "lies in both gate and up")


def test_weights_are_not_reloaded(tmp_path):
    with engine(save_float(tmp_path)) as llm, pytest.raises(RuntimeError, match="be reloaded"):
        llm.collective_rpc("reload_weights")


@pytest.mark.short
@pytest.mark.parametrize(
    "move",
    [
        lambda patch: patch.delattr(QuantizationConfig, "apply_vllm_mapper"),
        lambda patch: patch.setattr(FusedMoEMethodBase, "apply", lambda self, layer, logits: None),
        lambda patch: patch.setitem(sys.modules, "vllm.model_executor.layers.linear", None),
    ],
)
def test_hooks_that_have_moved(move, monkeypatch):
    move(monkeypatch)
    register()  # which harms nobody who gives no flag
    with pytest.raises(RuntimeError, match=r"hooks of vLLM .* are not those of"):
        Config()
