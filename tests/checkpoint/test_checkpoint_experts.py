"""Checkpoints of mixtures of experts: loading, saving and converting them."""

import copy
import json
import weakref
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch import nn

import mirgemm
from mirgemm import Fp8Experts
from mirgemm._checkpoint.files import Stored
from mirgemm._cli import main
from mirgemm.nn._float_experts import STACKS
from mirgemm.nn._scheme import RECIPES, Scheme
from support import reference
from support.checkpoints import (
    BLOCK,
    FAMILIES,
    assert_same_state,
    edited,
    refused,
    write_json,
    write_weights,
)
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F32, block_of, normal, scales
from support.experts import INTERMEDIATE, E, H, float_experts, float_stack, inputs, make_experts
from support.language_models import (
    deepseek_v3,
    distance,
    gpt_oss,
    granite_moe,
    logits,
    mixture,
    qwen3_moe,
)
from support.layers import FORMS

SHAPES = {"gate": (INTERMEDIATE, H), "up": (INTERMEDIATE, H), "down": (H, INTERMEDIATE)}
DEEPSEEK = FAMILIES["deepseek"]
# ComfyUI's header has to list each layer.
WITH_EXPERTS = [name for name, family in FAMILIES.items() if family.metadata is None]


def holder(experts=None):
    return nn.ModuleDict({"experts": experts or float_experts()})


def write(folder, family, tensors):
    markers = {name: tensor for name, tensor in family.extras.items() if name == "scaled_fp8"}
    if (record := family.extras.get("up.comfy_quant")) is not None:
        layers = [name.removesuffix("weight") for name in tensors if name.endswith(".weight")]
        markers = {f"{layer}comfy_quant": record.clone() for layer in layers}
    write_weights(folder, tensors | markers)
    if family.config is not None:
        write_json(folder / "config.json", {"quantization_config": family.config})
    if family.side_file is not None:
        write_json(folder / "hf_quant_config.json", family.side_file)


def random_matrix(family, shape):
    """Returns what is stored, by attribute, and the weight that it stands for."""
    w = normal(shape, family.weight_dtype, "cpu")
    scale = scales(shape, family.form, "cpu", family.scale_dtype, around=1 / 16)
    stored = {"weight": w}
    if scale is not None:
        stored[family.scale_name] = family.stored(scale).contiguous()
    if family.input_name:
        stored[family.input_name] = family.stored(scales((), "tensor", "cpu", family.scale_dtype))
    return stored, reference.dequantize(w, scale, block_of(family.form), dtype=F32)


def write_each_expert(folder, family):
    """Returns the stored tensors, and the float stacks that they stand for."""
    tensors, floats = {}, {part: [] for part in SHAPES}
    for expert in range(E):
        for part, shape in SHAPES.items():
            stored, weight = random_matrix(family, shape)
            tensors |= {f"experts.{expert}.{part}_proj.{key}": t for key, t in stored.items()}
            floats[part].append(weight)
    write(folder, family, tensors)
    gate, up, down = map(torch.stack, floats.values())
    return tensors, {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}


def write_stacks(folder, family):
    tensors, floats = {}, {}
    for name, shape in zip(STACKS, [(2 * INTERMEDIATE, H), SHAPES["down"]], strict=True):
        stored, weights = zip(*(random_matrix(family, shape) for _ in range(E)), strict=True)
        for key in stored[0]:
            suffix = key.removeprefix("weight") if key.startswith("weight") else f"_{key}"
            tensors[f"experts.{name}{suffix}"] = torch.stack([each[key] for each in stored])
        floats[name] = torch.stack(weights)
    write(folder, family, tensors)
    return tensors, floats


def assert_holds(experts, floats):
    for name, expected in floats.items():
        is_fp8 = isinstance(experts, Fp8Experts)
        actual = float_stack(experts, name) if is_fp8 else experts.get_parameter(name).detach()
        assert_same_bits(actual.cpu(), expected)


def assert_round_trips(model, folder):
    mirgemm.save_checkpoint(model, folder)
    mirgemm.load_checkpoint(restored := holder().to("meta"), folder)
    assert_same_state(restored, model)
    assert restored.experts._scheme == model.experts._scheme


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_tensor_for_each_expert_loads_without_loss(name, device, tmp_path):
    family, model = FAMILIES[name], holder().to(device)
    tensors, floats = write_each_expert(tmp_path, family)
    assert list(mirgemm.load_checkpoint(model, tmp_path).converted) == ["experts"]
    experts = model.experts
    assert_holds(experts, floats)
    assert_same_bits(
        experts.state_dict()["down_proj"][2].cpu(), tensors["experts.2.down_proj.weight"]
    )
    assert experts._scheme == Scheme(w_block=block_of(family.form), **family.keywords)
    if experts._scheme.act_quant == "static":
        gate, up, down = (tensors[f"experts.3.{p}_proj.{family.input_name}"].item() for p in SHAPES)
        assert experts.gate_up_proj_input_scale[3].item() == max(gate, up)
        assert experts.down_proj_input_scale[3].item() == down
    assert experts(*inputs(4, device)).isfinite().all()
    assert_round_trips(model, tmp_path / "again")


@pytest.mark.parametrize("name", ["deepseek", "mistral", "compressed-channel", "mxfp8", "unscaled"])
def test_stacks_load_without_loss(name, device, tmp_path):
    """With DeepSeek's blocks, one of them lies in both gate and up."""
    _, floats = write_stacks(tmp_path, FAMILIES[name])
    mirgemm.load_checkpoint(model := holder().to(device), tmp_path)
    assert isinstance(model.experts, Fp8Experts)
    assert_holds(model.experts, floats)
    assert_round_trips(model, tmp_path / "again")


def test_one_stored_matrix_is_in_memory_at_a_time(tmp_path, monkeypatch):
    write_each_expert(tmp_path, DEEPSEEK)
    read, matrices = Stored.read, []

    def watched(stored):
        tensor = read(stored)
        if stored.dtype == E4M3:
            assert all(matrix() is None for matrix in matrices)
            matrices.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(Stored, "read", watched)
    mirgemm.load_checkpoint(holder().to("meta"), tmp_path)
    assert len(matrices) == 3 * E


def test_a_block_that_is_used_twice_round_trips(tmp_path):
    mirgemm.quantize_model(model := nn.ModuleList([holder()] * 2))
    mirgemm.save_checkpoint(model, tmp_path)
    mirgemm.load_checkpoint(restored := nn.ModuleList([holder()] * 2), tmp_path)
    assert_same_state(restored, model)


def test_scales_of_several_dtypes_become_float32(tmp_path):
    _, floats = write_each_expert(tmp_path, FAMILIES["qwen-bf16"])
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors[key] = tensors[key := "experts.1.up_proj.weight_scale_inv"].float()
    mirgemm.load_checkpoint(model := holder(), tmp_path)
    assert model.experts.gate_up_proj_scale.dtype == F32
    assert_holds(model.experts, floats)


@pytest.mark.parametrize("writer", [write_each_expert, write_stacks])
def test_experts_that_cannot_be_swapped_are_dequantized(writer, tmp_path):
    _, floats = writer(tmp_path, DEEPSEEK)
    (model := holder()).experts._apply_gate = lambda rows: rows
    report = mirgemm.load_checkpoint(model, tmp_path)
    assert report.left == {"experts": "it has a gating function of its own, so it was dequantized"}
    assert_holds(model.experts, floats)


def test_experts_that_are_partly_float_are_dequantized(tmp_path):
    _, floats = write_each_expert(tmp_path, DEEPSEEK)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors["experts.1.down_proj.weight"] = floats["down_proj"][1].clone()
        del tensors["experts.1.down_proj.weight_scale_inv"]
    report = mirgemm.load_checkpoint(model := holder(), tmp_path)
    assert "not all stored in one way" in report.left["experts"]
    assert_holds(model.experts, floats)
    with refused(model := holder(make_experts("block")), r"1\.down_proj\.weight is a plain"):
        mirgemm.load_checkpoint(model, tmp_path)


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def with_tensor(name, shape, dtype=F32, value=1.0):
    return lambda tensors: tensors.update({name: torch.full(shape, value).to(dtype)})


FAULTS = {
    "the up of expert 2 is missing": without("experts.2.up_proj"),
    "the weight of expert 4 is missing": without("experts.4.down_proj"),
    r"its scale experts\.1\.gate_proj\.weight_scale_inv": without("experts.1.gate_proj.weight_s"),
    "is for expert 5, but the model has 5": with_tensor("experts.5.up_proj.weight", SHAPES["up"]),
    "are the same part of": with_tensor("experts.01.up_proj.weight", SHAPES["up"]),
    "are both for the model's": with_tensor("experts.down_proj", (E, *SHAPES["down"])),
    r"no place for experts\.0\.up_proj\.bias": with_tensor("experts.0.up_proj.bias", (160,)),
    r"but the model needs \[160, 200\]": with_tensor("experts.4.up_proj.weight", (8, H), E4M3),
    r"must have shape \[2, 2\]": with_tensor("experts.4.up_proj.weight_scale_inv", (1, 2)),
    "NaN or inf": with_tensor("experts.4.up_proj.weight_scale_inv", (2, 2), value=torch.nan),
    "is torch.int8": with_tensor("experts.4.up_proj.weight", SHAPES["up"], torch.int8),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_changes_nothing(message, tmp_path):
    write_each_expert(tmp_path, DEEPSEEK)
    with edited(tmp_path / "model.safetensors") as tensors:
        FAULTS[message](tensors)
    for model in holder(), holder(make_experts("block")):
        with refused(model, rf"model\.safetensors: .*{message}"):
            mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize(
    ("writer", "message"), [(write_each_expert, "no place for"), (write_stacks, "transposed")]
)
def test_experts_of_another_layout_are_never_misread(writer, message, tmp_path):
    writer(tmp_path, DEEPSEEK)
    (model := holder()).experts.is_concatenated = False
    with refused(model, message):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_fp8_experts_take_a_checkpoint_in_place(form, device, tmp_path):
    mirgemm.save_checkpoint(source := make_experts(form, device), tmp_path)
    tensors = (alike := make_experts(form, device)).state_dict()
    mirgemm.load_checkpoint(alike, tmp_path)
    assert_same_state(tensors, source)
    mirgemm.load_checkpoint(other := make_experts("static", device), tmp_path)
    call = inputs(4, device)
    assert_same_bits(other(*call), source(*call))


def test_a_scale_that_would_be_lost_is_not_saved(tmp_path):
    (experts := make_experts("tensor")).gate_up_proj_scale[1, 7] *= 2
    with pytest.raises(RuntimeError, match="gate_up_proj_scale varies within a tensor"):
        mirgemm.save_checkpoint(experts, tmp_path)


def loud(model):
    """Lets the experts dominate the logits, so that a mistake in them shows."""
    for name, stack in model.named_parameters():
        if stack.dim() == 3:
            stack.data *= 6 * torch.linspace(0.5, 1.5, stack.shape[1])[:, None]
        elif name.endswith("mlp.gate.weight"):
            stack.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("intermediate", [128, 96])
@pytest.mark.parametrize("build", [qwen3_moe, deepseek_v3])
def test_logits_agree_with_a_dequantized_twin(build, intermediate, device, tmp_path):
    # With every expert chosen, rounding cannot tip a token to another one.
    model = loud(build(moe_intermediate_size=intermediate, num_experts_per_tok=4))
    for folder in "fp8", "twin":
        model.save_pretrained(tmp_path / folder)
    with (
        edited(tmp_path / "fp8/model.safetensors") as tensors,
        edited(tmp_path / "twin/model.safetensors") as floats,
        edited(tmp_path / "fp8/config.json") as config,
    ):
        assert "model.layers.1.mlp.experts.3.up_proj.weight" in tensors
        config["quantization_config"] = DEEPSEEK.config
        for name in (name for name in floats if "_proj" in name):
            pair = tensors[name], tensors[f"{name}_scale_inv"] = reference.quantize(
                floats[name], BLOCK
            )
            floats[name] = reference.dequantize(*pair, BLOCK, dtype=F32)

    ours = mirgemm.from_pretrained(tmp_path / "fp8", device=device)
    twin = type(model).from_pretrained(tmp_path / "twin")
    assert isinstance(ours.model.layers[1].mlp.experts, Fp8Experts)
    assert distance(logits(ours), logits(twin)) < 0.12
    for layer in ours.modules():
        if hasattr(layer, "_scheme"):
            layer._scheme = Scheme(w_block=BLOCK)
    for each in ours, twin:  # and now with a choice of experts
        for layer in each.model.layers[-1].mlp.modules():
            layer.top_k = 2
    assert distance(logits(ours), logits(twin)) < 5e-3
    tokens = torch.tensor([[1, 2, 3]], device=device)
    assert ours.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


def convert(folder, recipe, *more):
    main(["convert", str(folder / "float"), str(folder / "converted"), "--recipe", recipe, *more])


@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        *((qwen3_moe, recipe) for recipe in RECIPES),
        (lambda: qwen3_moe(moe_intermediate_size=96), "block"),
        (mixture, "row"),
        (granite_moe, "block"),
        (granite_moe, "tensor"),
        (gpt_oss, "row"),
    ],
)
def test_every_route_gives_the_same_model(build, recipe, device, tmp_path, capsys):
    (model := build().to(BF16)).save_pretrained(tmp_path / "float", max_shard_size="300KB")
    skip, empty = "*.0.*experts", copy.deepcopy(model)
    report = mirgemm.quantize_model(model.to(device), recipe, skip=skip)
    assert any("experts" in name for name in report.converted)
    convert(tmp_path, recipe, "--skip", skip)
    assert str(report).splitlines()[0] in capsys.readouterr().out
    mirgemm.save_checkpoint(model, tmp_path / "saved")
    mirgemm.load_checkpoint(empty, tmp_path / "saved")
    assert_same_state(empty, model)
    floats = mirgemm.from_pretrained(tmp_path / "float", device=device, recipe=recipe, skip=skip)
    assert_same_state(floats, model)
    assert_same_state(mirgemm.from_pretrained(tmp_path / "converted"), model)


def qwen3_vl_moe():
    """Its published stacks are transposed, and here gate and up together are square."""
    text = qwen3_moe(moe_intermediate_size=64, num_hidden_layers=1).config.to_diff_dict()
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.mark.parametrize("fp8", [False, True])
def test_transposed_stacks_are_turned(fp8, tmp_path):
    model, prefix = qwen3_vl_moe(), "model.language_model.layers.0.mlp.experts"
    tensors, floats = model.state_dict(), {}
    for name in STACKS:
        key = f"{prefix}.{name}"
        floats[name], tensors[key] = tensors[key], tensors[key].mT.contiguous()
        if fp8:
            pair = reference.quantize(tensors[key], (32, 32))
            tensors[key], tensors[f"{key}_scale_inv"] = pair
            floats[name] = reference.dequantize(*pair, (32, 32), dtype=F32).mT
    write_weights(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()})
    config = DEEPSEEK.config | {"weight_block_size": [32, 32]}
    write_json(tmp_path / "config.json", {"quantization_config": config})
    mirgemm.load_checkpoint(model := qwen3_vl_moe(), tmp_path)
    assert isinstance(model.get_submodule(prefix), Fp8Experts) == fp8
    assert_holds(model.get_submodule(prefix), floats)


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("build", [qwen3_moe, mixture, deepseek_v3])
def test_transformers_loads_what_mirgemm_wrote(build, recipe, tmp_path):
    if recipe != "block":
        pytest.importorskip("compressed_tensors")
    (model := loud(build())).save_pretrained(tmp_path / "float")
    skip = ["--skip", "*.0.mlp.*"]
    mirgemm.quantize_model(model, recipe, skip=skip[1])
    mirgemm.save_checkpoint(model, tmp_path / "saved")
    convert(tmp_path, recipe, *skip)
    ours = model.model.layers[1].mlp.experts
    for folder in "saved", "converted":
        theirs, notes = type(model).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(notes.values())
        experts = theirs.model.layers[1].mlp.experts
        # Version 5.20, the last for Python 3.10, always dequantizes these to bfloat16.
        dtype = experts.down_proj.dtype
        assert_holds(experts, {name: float_stack(ours, name).to(dtype) for name in STACKS})
        assert_same_state(theirs.model.layers[0].mlp, model.model.layers[0].mlp)


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_transformers_loads_experts_with_a_mix_of_recipes(tmp_path):
    model = loud(qwen3_moe(moe_intermediate_size=256))
    mirgemm.quantize_model(model.model.layers[0], "block")
    mirgemm.quantize_model(model, "row")
    mirgemm.save_checkpoint(model, tmp_path)
    theirs = type(model).from_pretrained(tmp_path)
    for ours, other in zip(model.model.layers, theirs.model.layers, strict=True):
        floats = {name: float_stack(ours.mlp.experts, name) for name in STACKS}
        assert_holds(other.mlp.experts, floats)


def test_stacks_that_version_0_1_wrote_for_blocks_still_load(tmp_path):
    mirgemm.quantize_model(model := granite_moe(), "block")
    record = {"scale": "block", "act_quant": "group", "w_block": [128, 128]}
    tensors, layers = {}, {}
    for name, tensor in model.state_dict().items():
        if tensor.dtype == E4M3:
            layers[name.removesuffix(".weight")] = record
        tensors[f"{name}_inv" if name.endswith("_scale") else name] = tensor
    metadata = {"mirgemm": json.dumps({"version": 1, "layers": layers})}
    write_weights(tmp_path / "old", tensors, metadata=metadata)
    mirgemm.load_checkpoint(restored := granite_moe(), tmp_path / "old")
    assert_same_state(restored, model)
