"""What `load_checkpoint` does to models of each kind."""

import copy
import sys
import weakref

import pytest
import torch
from torch import nn

import mirgemm
from mirgemm._checkpoint.files import Stored
from support import language_models, reference
from support.checkpoints import (
    FAMILIES,
    Net,
    assert_same_state,
    edited,
    refused,
    write_json,
    write_weights,
)
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F32, normal
from support.layers import float_weight

BLOCK = (128, 128)
DEEPSEEK = FAMILIES["deepseek"]


def write_blocks(folder, tensors, fp8_names):
    """Quantizes tensors as they lie, in DeepSeek's format. Returns the state that it stands for."""
    stored, floats = {name: tensor.clone() for name, tensor in tensors.items()}, dict(tensors)
    for name in fp8_names:
        stored[name], stored[f"{name}_scale_inv"] = pair = reference.quantize(tensors[name], BLOCK)
        floats[name] = reference.dequantize(*pair, BLOCK, dtype=F32)
    write_weights(folder, stored)
    write_json(folder / "config.json", {"quantization_config": DEEPSEEK.config})
    return floats


def test_a_meta_model_ends_up_like_a_real_one(device, tmp_path):
    DEEPSEEK.write(tmp_path)
    real = Net().to(device, BF16).requires_grad_(False).eval()
    empty = copy.deepcopy(real).to("meta")
    report = mirgemm.load_checkpoint(real, tmp_path)
    assert mirgemm.load_checkpoint(empty, tmp_path, device=device) == report
    assert_same_state(empty, real)
    assert {t.device.type for t in empty.state_dict().values()} == {device}
    assert (empty.up.bias.dtype, empty.up.weight_scale.dtype) == (BF16, F32)
    assert not any(p.requires_grad for p in empty.parameters())
    assert not any(module.training for module in empty.modules())
    assert (report.bytes_before, report.bytes_after) == (2 * 136 * 464, 136 * 464 + 4 * 10)


def test_a_partly_meta_model_and_a_meta_default_device(tmp_path):
    DEEPSEEK.write(tmp_path)
    model, expected = Net(), Net()
    model.up.to("meta")
    mirgemm.load_checkpoint(expected, tmp_path)
    with torch.device("meta"):
        mirgemm.load_checkpoint(model, tmp_path)
    assert_same_state(model, expected)


def test_float_tensors_are_filled_in_place_and_owe_nothing_to_the_file(tmp_path):
    DEEPSEEK.write(tmp_path)
    model = Net()
    bias, head = model.up.bias, model.head.weight
    mirgemm.load_checkpoint(torch.compile(model, backend="eager"), tmp_path)
    assert model.up.bias is bias
    assert model.head.weight is head
    loaded = copy.deepcopy(model)
    file = tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert_same_state(model, loaded)


@pytest.mark.parametrize("recipe", [None, "row"])
def test_few_tensors_are_in_memory_twice_at_any_time(recipe, tmp_path, monkeypatch):
    model = language_models.llama()
    if recipe is None:
        mirgemm.quantize_model(model)
    mirgemm.save_checkpoint(model, tmp_path)
    alive, counts, read = weakref.WeakSet(), [], Stored.read

    def watched(stored):
        alive.add((tensor := read(stored)).untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(Stored, "read", watched)
    mirgemm.from_pretrained(tmp_path, recipe=recipe)
    assert len(counts) > 20
    assert max(counts) <= 2  # a weight and its scale


def test_each_float_weight_is_freed_before_the_next_is_read(tmp_path, monkeypatch):
    DEEPSEEK.write(tmp_path)
    model, held, read = Net(), {}, Stored.read
    first = weakref.ref(model.up.weight)

    def watched(stored):
        held[stored.name] = first() is not None
        return read(stored)

    monkeypatch.setattr(Stored, "read", watched)
    mirgemm.load_checkpoint(model, tmp_path)
    assert (held["up.weight"], held["down.weight"]) == (True, False)


@pytest.mark.parametrize(("recipe", "in_place"), [("block", True), ("row", False)])
def test_an_fp8_layer_stays_and_keeps_its_storage_if_it_can(recipe, in_place, device, tmp_path):
    DEEPSEEK.write(tmp_path)
    model, expected = Net().to(device), Net().to(device)
    mirgemm.quantize_model(model, recipe, skip="head")
    layer, weight, scale = model.up, model.up.weight, model.up.weight_scale
    for each in model, expected:
        mirgemm.load_checkpoint(each, tmp_path)
    assert model.up is layer
    assert (layer.weight is weight and layer.weight_scale is scale) == in_place
    x = normal((2, 200), F32, device)
    assert torch.equal(model(x), expected(x))


def test_a_float_weight_cannot_go_into_an_fp8_layer(tmp_path):
    DEEPSEEK.write(tmp_path)
    mirgemm.quantize_model(model := Net(), include="head")
    with refused(model, r"head\.weight is a plain torch\.float32 tensor, but .* is FP8"):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add_module("more", nn.LayerNorm(1)), r"missing: more\.weight, more\."),
        (lambda model: model.add_module("down", nn.Linear(136, 264)), r"missing: down\.bias"),
        (lambda model: delattr(model, "norm"), r"no place for norm\.bias, norm\.weight"),
        (lambda model: delattr(model, "down"), r"no place for down\.weight"),
        (lambda model: model.add_module("norm", nn.LayerNorm(1)), r"norm\.\w+ has shape \[200\]"),
    ],
)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_checkpoint_of_another_model_changes_nothing(change, message, place, tmp_path):
    DEEPSEEK.write(tmp_path)
    change(model := Net())
    with refused(model.to(place), rf"model\.safetensors: .*{message}"):
        mirgemm.load_checkpoint(model, tmp_path)


def test_what_cannot_be_swapped_is_dequantized_and_reported(device, tmp_path):
    def build():
        return nn.ModuleDict({"table": nn.Embedding(9, 160), "attn": nn.MultiheadAttention(160, 2)})

    floats = write_blocks(tmp_path, build().state_dict(), ["table.weight", "attn.out_proj.weight"])
    report = mirgemm.load_checkpoint(model := build().to(device), tmp_path)
    assert_same_state(model, floats)
    assert report.left["attn.out_proj"].endswith("by its weight, so it was dequantized")


def test_a_bare_linear_layer_cannot_become_fp8_but_an_fp8_one_loads(tmp_path):
    floats = write_blocks(tmp_path, nn.Linear(8, 4).state_dict(), ["weight"])
    with refused(layer := nn.Linear(8, 4), "weight is FP8, and needs an Fp8Linear"):
        mirgemm.load_checkpoint(layer, tmp_path)
    mirgemm.load_checkpoint(layer := mirgemm.Fp8Linear(8, 4), tmp_path)
    assert torch.equal(float_weight(layer), floats["weight"])


def tied():
    model = nn.ModuleDict({"table": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)})
    model["head"].weight = model["table"].weight
    return model


@pytest.mark.parametrize("layers", [["table"], ["head"], ["table", "head"]])
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_tied_weights_load_from_either_name_and_stay_tied(layers, place, tmp_path):
    values = torch.randn(6, 4)
    write_weights(tmp_path, {f"{layer}.weight": values.clone() for layer in layers})
    with torch.device(place):
        model = tied()
    mirgemm.load_checkpoint(model, tmp_path)
    assert model["head"].weight is model["table"].weight
    assert torch.equal(model["head"].weight, values)


def test_tied_weights_that_the_checkpoint_tells_apart(tmp_path):
    write_blocks(tmp_path, tied().state_dict(), ["head.weight"])
    with refused(model := tied(), r"head\.weight differs from table\.weight, but the model ties"):
        mirgemm.load_checkpoint(model, tmp_path)


def test_a_meta_buffer_that_no_checkpoint_holds_is_named(tmp_path):
    DEEPSEEK.write(tmp_path)
    model = Net().to("meta")
    model.norm.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with refused(model, r"norm\.table is on the meta device and is not part of a checkpoint"):
        mirgemm.load_checkpoint(model, tmp_path)
    model.norm.table = table = torch.ones(3)
    mirgemm.load_checkpoint(model, tmp_path)
    assert model.norm.table is table


def test_transformers_computes_its_own_meta_buffers_but_no_others(device, tmp_path):
    saved = language_models.tied_llama().to(device)
    mirgemm.quantize_model(saved)
    mirgemm.save_checkpoint(saved, tmp_path)
    with torch.device("meta"):
        model, changed = language_models.tied_llama(), language_models.tied_llama()
        changed.model.rotary_emb.register_buffer("steps", torch.arange(3), persistent=False)
    mirgemm.load_checkpoint(model, tmp_path, device=device)
    assert torch.equal(language_models.logits(model), language_models.logits(saved))
    with refused(changed, r"rotary_emb\.steps is on the meta device"):
        mirgemm.load_checkpoint(changed, tmp_path)


@pytest.mark.parametrize("like_linear", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_conv1d_weights_may_lie_either_way_round(like_linear, hooked, tmp_path):
    from transformers.pytorch_utils import Conv1D

    def build():
        return nn.Sequential(Conv1D(300, 140), nn.Tanh(), Conv1D(300, 300))

    def turned(name, tensor):
        return tensor.T if like_linear and name.endswith("weight") else tensor

    tensors = {name: turned(name, tensor) for name, tensor in build().state_dict().items()}
    floats = write_blocks(tmp_path, tensors, ["0.weight", "2.weight"])
    model = build()
    if hooked:
        model[2].register_forward_hook(lambda *_: None)
    mirgemm.load_checkpoint(model, tmp_path)
    square = model[2].weight if hooked else float_weight(model[2]).T
    assert torch.equal(square, turned("weight", floats["2.weight"]))
    assert torch.equal(float_weight(model[0]).T, turned("weight", floats["0.weight"]))


def test_experts_that_are_linear_layers_load(tmp_path):
    def build():
        return nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(2))})

    write_blocks(tmp_path, build().state_dict(), ["experts.0.weight", "experts.1.weight"])
    assert list(mirgemm.load_checkpoint(build(), tmp_path).converted) == ["experts.0", "experts.1"]


def test_every_byte_survives(tmp_path):
    weight = torch.arange(256).byte().view(E4M3).view(16, 16)
    write_weights(tmp_path, {"0.weight": weight})
    mirgemm.load_checkpoint(model := nn.Sequential(nn.Linear(16, 16, bias=False)), tmp_path)
    assert_same_bits(model.state_dict()["0.weight"], weight)


def test_bad_arguments_and_a_missing_package(tmp_path, monkeypatch):
    DEEPSEEK.write(tmp_path)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got"):
        mirgemm.load_checkpoint(tmp_path, Net())
    with refused(model := Net(), "device must be one that can hold values", ValueError):
        mirgemm.load_checkpoint(model, tmp_path, device="meta")
    with pytest.raises(RuntimeError, match=r"0\.weight has no shape yet"):
        mirgemm.load_checkpoint(nn.Sequential(nn.LazyLinear(2)), tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with refused(model, r"needs safetensors: pip install 'mirgemm\[models\]'", ImportError):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("value", [0.0, -0.5, 1e-42])
def test_an_input_scale_that_cannot_divide_is_refused(value, tmp_path):
    FAMILIES["autofp8-static"].write(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors["down.input_scale"].fill_(value)
    with refused(model := Net(), r"model\.safetensors: down\.input_scale must be above 0"):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("stored_twice", [False, True])
def test_ties_that_accelerate_left_out_are_made(stored_twice, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    state = language_models.tied_llama().state_dict()
    names = [name for name in state if stored_twice or name != "lm_head.weight"]
    write_weights(tmp_path, {name: state[name].clone() for name in names})
    with accelerate.init_empty_weights():
        model = language_models.tied_llama()
    mirgemm.load_checkpoint(model, tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_state(model, state)
