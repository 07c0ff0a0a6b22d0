"""Each published format, and configs and scales that do not add up."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mirgemm
from support.checkpoints import (
    FAMILIES,
    LAYERS,
    Net,
    compressed,
    edited,
    refused,
    write_json,
    write_weights,
)
from support.checks import assert_same_bits
from support.data import E4M3, F32, normal, scales


def assert_runs_as(layer, call, device="cpu"):
    call = {key: v.to(device) if isinstance(v, torch.Tensor) else v for key, v in call.items()}
    assert_same_bits(layer.state_dict()["weight"], call["w"])
    if call["w_scale"] is not None:
        assert_same_bits(layer.weight_scale, call["w_scale"])
    x = normal((3, layer.in_features), F32, device)
    assert_same_bits(layer(x).detach(), mirgemm.fp8_mm(x, **call))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_as_it_is_stored(family, shards, device, tmp_path):
    calls = FAMILIES[family].write(tmp_path, shards=shards)
    model = Net().to(device)
    report = mirgemm.load_checkpoint(model, tmp_path)
    assert tuple(report.converted) == LAYERS
    assert report.left == {"head": "it is stored as torch.float32"}
    for name, call in calls.items():
        assert_runs_as(model.get_submodule(name), call, device)


@pytest.mark.parametrize(
    "place",
    [
        lambda config: {"compression_config": config},
        lambda config: {
            "quantization_config": None,
            "text_config": {"quantization_config": config},
        },
    ],
)
def test_the_config_may_be_in_another_place(place, tmp_path):
    family = FAMILIES["compressed-channel"]
    calls = family.write(tmp_path)
    write_json(tmp_path / "config.json", place(family.config))
    mirgemm.load_checkpoint(model := Net(), tmp_path)
    assert_runs_as(model.up, calls["up"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    calls = FAMILIES["deepseek"].write(tmp_path, shards=2)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    mirgemm.load_checkpoint(model := Net(), tmp_path)
    assert_runs_as(model.down, calls["down"])


@pytest.mark.parametrize(
    ("weight_only", "by_token"),
    [(["up"], ["re:.*"]), (["re:u."], ["Linear"]), (["Linear"], ["down"])],
)
def test_a_layer_gets_the_group_that_targets_it_most_closely(weight_only, by_token, tmp_path):
    calls = FAMILIES["compressed-channel"].write(tmp_path)
    with edited(tmp_path / "config.json") as config:
        groups = config["quantization_config"]["config_groups"]
        groups["other"] = groups["group_0"] | {"targets": weight_only, "input_activations": None}
        groups["attention"] = {"targets": ["Attention"], "weights": None}
        groups["group_0"]["targets"] = by_token
    mirgemm.load_checkpoint(model := Net(), tmp_path)
    assert_runs_as(model.up, calls["up"] | {"act_quant": "none"})
    assert_runs_as(model.down, calls["down"])


@pytest.mark.parametrize("family", ["unscaled", "comfy-marker"])
def test_norms_and_biases_that_were_cast_too_become_floats_again(family, tmp_path):
    FAMILIES[family].write(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors["norm.weight"], tensors["up.bias"] = (normal(n, E4M3, "cpu") for n in (200, 136))
    mirgemm.load_checkpoint(model := Net(), tmp_path)
    assert torch.equal(model.norm.weight, tensors["norm.weight"].float())
    assert torch.equal(model.up.bias, tensors["up.bias"].float())


def retargeted(*targets):
    config = compressed({"strategy": "channel"})
    config["config_groups"]["group_0"]["targets"] = list(targets)
    other = compressed({"strategy": "tensor"})["config_groups"]["group_0"]
    config["config_groups"]["other"] = other | {"targets": ["head"]}
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method must be 'fp8' or .*, got 'gptq'"),
        ({"bits": 4}, "quant_method must be .*, but it is missing"),
        ("fp8", "quantization_config must be an object, got 'fp8'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size must be two"),
        ({"quant_method": "fp8", "weight_block_size": [True, 8]}, "weight_block_size must be two"),
        ({"quant_method": "fp8", "scale_fmt": "e5m3"}, "scale_fmt must be"),
        ({"quant_method": "fp8", "activation_scheme": "lazy"}, "activation_scheme must be"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 0}, "activation_scale_ub must be"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo must be .*'NVFP4'"),
        (compressed({"strategy": "channel"}, format="pack-quantized"), "format must be"),
        (compressed({"strategy": "channel", "type": "int"}), r"group_0\.weights\.type must be"),
        (compressed({"strategy": "channel", "num_bits": 4}), "num_bits must be 8, got 4"),
        (compressed({"strategy": "channel", "symmetric": False}), "symmetric must be true"),
        (compressed({"strategy": "group"}), "group_size must be a positive whole number"),
        (compressed({"strategy": "channel"}, {"strategy": "token"}), "strategy must be 'tensor'"),
        (compressed({"strategy": "channel"}) | {"transform_config": {"a": 1}}, "transforms"),
        (retargeted("re:("), "targets must be valid regular expressions"),
        (retargeted("up"), r"down\.weight is FP8, but no group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_named_with_its_key(config, message, tmp_path):
    replace(FAMILIES["compressed-channel"], config=config).write(tmp_path)
    with refused(model := Net(), rf"config\.json: .*{message}"):
        mirgemm.load_checkpoint(model, tmp_path)


def test_comfyui_layers_in_other_formats_are_refused(tmp_path):
    header = json.dumps({"layers": {"up": "float8_e4m3fn", "down": {"format": "nvfp4"}}})
    replace(FAMILIES["comfy-header"], metadata={"_quantization_metadata": header}).write(tmp_path)
    with refused(model := Net(), r"model\.safetensors: .*layers\.down\.format must be .*'nvfp4'"):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "tensor", "message"),
    [
        ("deepseek", "down.weight_scale_inv", None, "is missing"),
        ("comfy-marker", "down.scale_weight", None, "is missing"),
        ("mistral", "down.activation_scale", None, "is missing"),
        ("deepseek", "down.weight_scale_inv", torch.ones(2, 3), r"shape \[3, 2\] .* got \[2, 3\]"),
        ("deepseek", "down.weight_scale_inv", torch.ones(()), r"shape \[3, 2\] .* got \[\]"),
        ("fbgemm", "down.weight_scale", torch.ones(1, 264), r"shape \[264, 1\]"),
        ("mistral", "down.weight_scale_inv", torch.ones(3, 2), "one element .*weight_block_size"),
        ("mistral", "down.activation_scale", torch.ones(2), "must have one element"),
        ("deepseek", "down.weight_scale_inv", torch.ones(3, 2).byte(), "must be a float scale"),
        ("deepseek", "down.weight_scale_inv", torch.full((3, 2), torch.nan), "NaN or infinite"),
        ("mxfp8", "down.weight_scale", torch.full((264, 5), 255).byte(), "NaN or infinite"),
        ("deepseek", "down.weight_scale", torch.ones(3, 2), ""),
        ("deepseek", "head.weight_scale_inv", torch.ones(1, 3), ""),
        ("compressed-channel", "down.input_scale", torch.ones(1), ""),
        ("unscaled", "down.weight_scale", torch.ones(()), "unknown format"),
        ("unscaled", "down.scale", torch.ones(()), ""),
        ("deepseek", "down.weight", torch.ones(264).to(E4M3), "must have 2 dimensions"),
        ("mistral", "down.weight", torch.ones(136, 264).to(E4M3), r"needs \[264, 136\]"),
        ("deepseek", "up.bias", torch.ones(136).to(E4M3), "float8_e4m3fn, but the model needs"),
        ("deepseek", "down.weight", torch.ones(4).to(torch.float8_e4m3fnuz), "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named_with_its_file(family, name, tensor, message, tmp_path):
    FAMILIES[family].write(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors[name] = tensor
        if tensor is None:
            del tensors[name]
    with refused(model := Net(), rf"model\.safetensors: .*{name}.*{message}"):
        mirgemm.load_checkpoint(model, tmp_path)


SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(SIZES, SIZES, SIZES)
def test_a_grid_loads_just_if_it_has_the_shape_that_the_config_implies(shape, block, claimed):
    w, scale = normal(shape, E4M3, "cpu"), scales(shape, block, "cpu")
    model = torch.nn.Sequential(torch.nn.Linear(shape[1], shape[0], bias=False))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_weights(folder, {"0.weight": w, "0.weight_scale_inv": scale})
        config = {"quant_method": "fp8", "weight_block_size": claimed}
        write_json(folder / "config.json", {"quantization_config": config})
        if scales(shape, claimed, "cpu").shape == scale.shape:
            mirgemm.load_checkpoint(model, folder)
            call = {"w": w, "w_scale": scale, "w_block": claimed, "act_quant": "group"}
            assert_runs_as(model[0], call)
        else:
            with refused(model, r"0\.weight_scale_inv must have shape"):
                mirgemm.load_checkpoint(model, folder)
