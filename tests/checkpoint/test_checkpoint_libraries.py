"""Checkpoints that the formats' own libraries write for mirgemm, and read from it."""

import dataclasses
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import transformers

import mirgemm
from mirgemm._cli import main
from support.checkpoints import FAMILIES, edited, write_weights
from support.language_models import distance, gpt2, llama, logits, tied_llama
from support.layers import float_weight

pytestmark = pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
needs_compressed_tensors = pytest.mark.skipif(
    not find_spec("compressed_tensors"), reason="needs compressed-tensors"
)

# Rounding activations to FP8 costs these models about 0.05. A wrong scale costs far more.
ROUNDING, EXACT = 0.1, 1e-5


def uneven(model):
    """Gives each row and each block a scale that is its own."""
    for weight in model.parameters():
        if weight.dim() == 2:
            rows, cols = (torch.linspace(0.3, 1.5, size) for size in weight.shape)
            weight.data *= rows[:, None] * cols
    return model


def with_float_activations(model):
    for layer in model.modules():
        if isinstance(layer, mirgemm.Fp8Linear):
            layer.input_scale = None
            layer._scheme = dataclasses.replace(layer._scheme, act_quant="none", act_pow2=False)
    return model


def assert_agree(ours, theirs):
    """`theirs` has dequantized weights, and quantizes no activations."""
    assert distance(logits(ours), logits(theirs)) < ROUNDING
    assert distance(logits(with_float_activations(ours)), logits(theirs)) < EXACT


def dequantized_by_transformers(folder, config):
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config(dequantize=True), output_loading_info=True
    )
    assert not notes["missing_keys"]
    return model


def calibrate(layer):
    """Sets a layer's scales from its weight's ranges, as llm-compressor's observers would."""
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, (n, k) = layer.quantization_scheme.weights, layer.weight.shape
    grid = torch.atleast_2d(layer.weight_scale).shape
    blocks = layer.weight.detach().view(grid[0], n // grid[0], grid[1], k // grid[1])
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings)
    layer.weight_scale.data = scale.view_as(layer.weight_scale).to(layer.weight.dtype)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(8 / 448)


@needs_compressed_tensors
@pytest.mark.parametrize(
    ("preset", "act_quant"),
    [
        ("FP8", "static"),
        ("FP8_DYNAMIC", "token"),
        ("FP8_BLOCK", "group"),
        ("MXFP8", "group"),
        ("MXFP8A16", "none"),
    ],
)
def test_loads_what_compressed_tensors_wrote(preset, act_quant, tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    model = uneven(llama())
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    model.apply(quantization.disable_quantization)

    ours = mirgemm.from_pretrained(tmp_path)
    assert ours.model.layers[1].mlp.up_proj._scheme.act_quant == act_quant
    assert_agree(ours, model.float())


@pytest.mark.parametrize(
    "options", [{}, {"weight_block_size": (32, 64)}, {"scale_fmt": "ue8m0"}], ids=str
)
def test_loads_what_transformers_wrote(options, tmp_path):
    """Its loader quantizes only on a GPU, so this calls the step that does it."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = uneven(llama())
    model.config.quantization_config = config = transformers.FineGrainedFP8Config(**options)
    step = Fp8Quantize(SimpleNamespace(quantization_config=config))
    state = model.state_dict()
    state |= step.convert({name: [state[name]] for name in state if name.endswith("proj.weight")})
    model.save_pretrained(tmp_path, state_dict=state, max_shard_size="200KB")

    theirs = dequantized_by_transformers(tmp_path, transformers.FineGrainedFP8Config)
    assert_agree(mirgemm.from_pretrained(tmp_path), theirs)


def assert_transformers_loads(model, folder):
    theirs, notes = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    assert distance(logits(theirs), logits(model)) < ROUNDING
    for name, layer in model.named_modules():
        if isinstance(layer, mirgemm.Fp8Linear):
            weight = (other := theirs.get_submodule(name)).weight
            weight = weight if isinstance(other, torch.nn.Linear) else weight.T
            assert torch.equal(weight, float_weight(layer))


@pytest.mark.parametrize("recipe", ["row", "block", "tensor", "weight_only"])
@pytest.mark.parametrize("build", [llama, tied_llama, gpt2])
@pytest.mark.parametrize("writer", ["save_checkpoint", "convert"])
def test_transformers_loads_what_mirgemm_wrote(writer, build, recipe, tmp_path):
    if build is not gpt2 and recipe != "block":
        pytest.importorskip("compressed_tensors")
    (model := uneven(build())).save_pretrained(tmp_path / "float")
    mirgemm.quantize_model(model, recipe, skip="*.0.mlp.*")
    if writer == "convert":
        main(f"convert {tmp_path}/float {tmp_path}/fp8 --recipe {recipe} --skip *.0.mlp.*".split())
    else:
        mirgemm.save_checkpoint(model, tmp_path / "fp8")
    assert_transformers_loads(model, tmp_path / "fp8")


@needs_compressed_tensors
def test_transformers_loads_a_mix_of_recipes(tmp_path):
    model = uneven(llama())
    mirgemm.quantize_model(model.model.layers[0], "block")
    mirgemm.quantize_model(model.model.layers[1].mlp, "tensor")
    mirgemm.quantize_model(model, "row")
    mirgemm.save_checkpoint(model, tmp_path)
    assert_transformers_loads(model, tmp_path)

    with edited(tmp_path / "model.safetensors"):
        pass  # the header's record is lost, as when another program writes the file again
    assert torch.equal(logits(mirgemm.from_pretrained(tmp_path)), logits(model))


def test_transformers_dequantizes_a_scheme_that_is_no_recipe(tmp_path):
    mirgemm.quantize_model(model := uneven(llama()))
    mirgemm.save_checkpoint(model, tmp_path)
    write_weights(tmp_path, model.state_dict())
    with edited(tmp_path / "config.json") as config:
        config["quantization_config"] = FAMILIES["fbgemm"].config | {"activation_scale_ub": 99}
    mirgemm.save_checkpoint(model := mirgemm.from_pretrained(tmp_path), tmp_path)
    assert_transformers_loads(model, tmp_path)
